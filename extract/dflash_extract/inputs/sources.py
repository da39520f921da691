"""What `--data` names, as a list of files: paths, globs, folders, saved datasets, Hub ids and `s3://`."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.local import is_remote
from dflash_shared.storage.s3_mirror import for_reading
from dflash_shared.terminal import note

_DATA_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|arrow|feather|csv|tsv)(\.(gz|bz2|xz|zstd?|lz4))?$|\.zip$", re.I)
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_ID = re.compile(r"([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?::([^:]*))?(?::([^:]+))?")


@dataclass(frozen=True)
class DataFile:
    name: str  # as the user knows it
    place: Path | str  # a local path, or a Hub address that is pinned to a commit

    def open(self) -> IO[bytes]:
        if isinstance(self.place, Path):
            return self.place.open("rb")
        from datasets.utils.file_utils import xopen  # which retries a read that breaks off

        return xopen(self.place, "rb")

    @cached_property
    def sha256(self) -> str:
        """Of the content. A pinned address stands for its content, which is then not fetched twice."""
        if isinstance(self.place, str):
            return hashlib.sha256(self.place.encode()).hexdigest()
        with self.place.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def joint_sha256(files: Sequence[DataFile]) -> str:
    hashes = [each.sha256 for each in files]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest()


@contextmanager
def data_files(settings: DataSettings) -> Iterator[list[DataFile]]:
    """In the order given, each file once. Those on S3 have a local copy until the block ends."""
    with ExitStack() as copies:
        files: dict[object, DataFile] = {}
        for entry in settings.data:
            found = _remote(entry, settings, copies) if is_remote(entry) else _local_or_hub(entry, settings)
            if not found:
                raise DFlashError(f"--data {entry} holds no JSONL, JSON, Parquet, Arrow, CSV or TSV file; give one")
            if len(found) > 1:
                note(f"{entry}: {len(found):,} files, from {found[0].name} to {found[-1].name}")
            for each in found:
                files.setdefault(each.place.resolve() if isinstance(each.place, Path) else each.place, each)
        yield list(files.values())


def _local_or_hub(entry: str, settings: DataSettings) -> list[DataFile]:
    path = Path(os.path.expanduser(entry))
    if path.is_dir():
        return _folder(path, settings)
    if path.is_file():
        return [DataFile(str(path), path)]
    if path.exists():
        raise DFlashError(f"--data {entry} is a pipe or device, and data is read twice; save it to a file")
    if glob.has_magic(entry):
        matches = [Path(each) for each in sorted(glob.glob(str(path), recursive=True))]
        if not matches:
            raise DFlashError(f"--data {entry} matches no file; check the pattern")
        files = [each for each in matches if each.is_file()]
        named = _data_among(files, entry, also=".txt") or files
        folders = [each for each in matches if each.is_dir() and "**" not in entry]
        return [DataFile(str(each), each) for each in named] + [f for each in folders for f in _folder(each, settings)]
    hub = _HUB_ID.fullmatch(entry)
    if hub and not _DATA_NAME.search(hub[1]) and not Path(path.parts[0]).is_dir():
        return _dataset(hub[1], hub[2], hub[3] or settings.data_config, hub[4] or settings.data_split)
    raise DFlashError(f"--data {entry} is not a file; give a file, a folder, a glob or a Hub id such as OWNER/NAME")


def _remote(url: str, settings: DataSettings, copies: ExitStack) -> list[DataFile]:
    magic = re.search(r"[^/]*[*?\[]", url)
    root, pattern = (url[: magic.start()], url[magic.start() :]) if magic else (url, "")
    ending = PurePosixPath(pattern.replace("**", "*")).name or "*"
    local = copies.enter_context(for_reading(root, None, lambda key: not key or PurePosixPath(key).match(ending)))
    found = _local_or_hub(f"{glob.escape(str(local))}/{pattern}" if pattern else str(local), settings)
    return [DataFile(each.name.replace(str(local), root.rstrip("/")), each.place) for each in found]


def _folder(folder: Path, settings: DataSettings) -> list[DataFile]:
    if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
        return _saved(folder, settings.data_split)
    if settings.data_config or settings.data_split:
        return _dataset(str(folder.absolute()), None, settings.data_config, settings.data_split)
    shown = (each for each in folder.rglob("*") if not any(p.startswith(".") for p in each.relative_to(folder).parts))
    return [DataFile(str(each), each) for each in _data_among(sorted(filter(Path.is_file, shown)), str(folder))]


def _data_among(files: list[Path], entry: str, also: str | None = None) -> list[Path]:
    files = [each for each in files if each.name not in _NOT_DATA and not re.match("README|LICEN[SC]E", each.name)]
    others = {each for each in files if not _DATA_NAME.search(each.name) and each.suffix != also}
    if others and len(others) < len(files):
        note(f"{entry}: passing over {len(others):,} files of other kinds, such as {min(others)}")
    return [each for each in files if each not in others]


def _saved(folder: Path, split: str | None) -> list[DataFile]:
    import datasets

    with _resolving(str(folder), "give a folder that `save_to_disk` wrote"):
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    if isinstance(saved, datasets.DatasetDict):
        saved = saved[_split(list(saved), split, str(folder))]
    return [DataFile(each["filename"], Path(each["filename"])) for each in saved.cache_files]


def _dataset(name: str, revision: str | None, config: str | None, split: str | None) -> list[DataFile]:
    """`datasets` says which files a config and split have. Its loaders would force one schema on all rows."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # which would ask another service for sizes that are not used
    with _resolving(name, "check the id, --data-config and your login"):
        by_split = datasets.load_dataset_builder(name, config, revision=revision).config.data_files
    if not by_split:
        raise DFlashError(f"--data {name} is cached, but the Hub cannot be reached for its files; check the network")
    addresses = by_split[_split([str(each) for each in by_split], split, name)]
    return [
        DataFile(re.sub(r"^hf://datasets/|@\w+(?=/)", "", each), each if "://" in each else Path(each))
        for each in addresses
    ]


def _split(present: list[str], asked: str | None, name: str) -> str:
    split = asked or (present[0] if len(present) == 1 else "train")
    if split not in present:
        raise DFlashError(f"--data {name} has no split {split}; give --data-split one of {', '.join(present)}")
    return split


@contextmanager
def _resolving(name: str, cure: str) -> Iterator[None]:
    import datasets

    datasets.disable_progress_bars()
    try:
        yield
    except Exception as error:  # the Hub client and `datasets` raise kinds of their own
        text = " ".join(str(error).split()).replace(". ", ", ").rstrip(".")
        raise DFlashError(f"--data {name} cannot be opened ({text[:400] or reason(error)}); {cure}") from None
