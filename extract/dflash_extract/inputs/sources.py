"""Turns what `--data` names into a list of files: paths, globs, folders, saved datasets, Hub ids and `s3://`."""

import glob
import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from dflash_extract.inputs.dataset_files import is_saved_dataset, saved_split_files, split_addresses
from dflash_extract.inputs.naming import Entry, named_entries
from dflash_extract.inputs.outputs import Outputs, is_answer_file
from dflash_extract.settings import DataSettings, GenerateSettings
from dflash_shared.errors import DFlashError
from dflash_shared.storage.local import is_remote
from dflash_shared.storage.s3_mirror import for_reading
from dflash_shared.terminal import note

_DATA_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|arrow|feather|csv|tsv)(\.(gz|bz2|xz|zstd?|lz4))?$|\.zip$", re.I)
_METADATA_NAMES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_DOCUMENT_NAME = re.compile("README|LICEN[SC]E")
# OWNER/NAME@REVISION:CONFIG:SPLIT. A revision may have slashes, as refs/convert/parquet does, but git allows no colon.
_HUB_ID = re.compile(
    r"(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^\s:]+))?(?::(?P<config>[^:]*))?(?::(?P<split>[^:]+))?"
)
_HUB_ADDRESS = re.compile(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>\w+)/(?P<path>.+)")
_PART_WITH_WILDCARD = re.compile(r"[^/]*[*?\[]")
_EMPTY_SHA256 = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class DataFile:
    """One file of the user's data, on this machine or on the Hub."""

    name: str  # as the user knows it
    place: Path | str  # a local path, or a Hub address that is pinned to a commit
    commit: str | None = None  # that commit
    entry: Entry | None = None  # the `--data` that gave it

    def open(self) -> IO[bytes]:
        if isinstance(self.place, Path):
            return self.place.open("rb")
        from datasets.utils.file_utils import xopen  # which retries a read that breaks off

        return xopen(self.place, "rb")

    @cached_property
    def sha256(self) -> str:
        """The hash identifies the content. A pinned address stands for its content, which saves a second download."""
        if isinstance(self.place, str):
            return hashlib.sha256(self.place.encode()).hexdigest()
        with self.place.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def local_paths(files: Sequence[DataFile]) -> list[Path]:
    """Return the paths whose permissions an output must respect. A copy from S3 lies in a private folder."""
    return [file.place for file in files if isinstance(file.place, Path)]


def joint_sha256(files: Sequence[DataFile]) -> str:
    """Return one hash for these files in this order. Empty ones do not count: an `--unusable-list` may leave one."""
    return _joined([file.sha256 for file in files if file.sha256 != _EMPTY_SHA256])


def is_same_data(files: Sequence[DataFile], sha256: str) -> bool:
    """Tell whether these are the files that had this joint hash. Earlier releases counted the empty files too."""
    return sha256 in (joint_sha256(files), _joined([file.sha256 for file in files]))


def _joined(hashes: list[str]) -> str:
    if len(hashes) == 1:
        return hashes[0]
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


@contextmanager
def data_files(settings: DataSettings) -> Iterator[list[DataFile]]:
    """Give the files in the order named, each once. Those on S3 have a local copy until the block ends."""
    with ExitStack() as copies:
        by_place: dict[Path | str, DataFile] = {}
        for entry in named_entries(settings.data):
            for file in _entry_files(entry.path, settings, copies):
                place = file.place.resolve() if isinstance(file.place, Path) else file.place
                first = by_place.setdefault(place, replace(file, entry=entry)).entry
                if first and first != entry and entry.is_named:
                    note(f"warning: {file.name} is read once, for the source {first.name} and not for {entry.name}")
        yield list(by_place.values())


def _entry_files(entry: str, settings: DataSettings, copies: ExitStack) -> list[DataFile]:
    """Return the files that one `--data` names, and tell the user if they are several."""
    files = _s3_files(entry, settings, copies) if is_remote(entry) else _local_or_hub_files(entry, settings)
    if not files:
        raise DFlashError(f"--data {entry} holds no JSONL, JSON, Parquet, Arrow, CSV or TSV file; give one")
    if isinstance(settings, GenerateSettings):
        files = _without_answers(files, entry)
    if len(files) > 1:
        note(f"{entry}: {len(files):,} files, from {files[0].name} to {files[-1].name}")
    return files


def _without_answers(files: list[DataFile], entry: str) -> list[DataFile]:
    """Earlier answers that lie beside the prompts are not more prompts. On their own, they are answered anew."""
    answers = [file.name for file in files if isinstance(file.place, Path) and is_answer_file(file.place)]
    if len(answers) == len(files):
        return files
    _note_passed_over(entry, answers, "of answers")
    return [file for file in files if file.name not in answers]


def _s3_files(url: str, settings: DataSettings, copies: ExitStack) -> list[DataFile]:
    """Copy an object, a prefix or what a glob may match to this machine, and choose among the copies as usual."""
    root = _before_wildcards(url)
    pattern = url.removeprefix(root)
    # Only the pattern's last part limits what is downloaded. The whole of it is applied to the copies.
    name_pattern = PurePosixPath(pattern.replace("**", "*")).name or "*"
    outputs = Outputs(root, settings)

    def is_wanted(key: str) -> bool:
        if not key:  # `root` is itself an object
            return True
        path = PurePosixPath(key)
        may_match = any(each.match(name_pattern) for each in (path, *path.parents))  # a glob may match a folder
        return may_match and not outputs.has_path(path)

    copy = str(copies.enter_context(for_reading(root, None, is_wanted)))
    if not pattern and not os.path.exists(copy):  # all that is there is ours
        return []
    local_entry = f"{glob.escape(copy)}/{pattern}" if pattern else copy
    files = _local_or_hub_files(local_entry, settings)
    return [DataFile(file.name.replace(copy, root.rstrip("/")), file.place) for file in files]


def _before_wildcards(pattern: str) -> str:
    """Return the folders that a pattern starts with, up to the first name that has a wildcard."""
    wildcard = _PART_WITH_WILDCARD.search(pattern)
    return pattern[: wildcard.start()] if wildcard else pattern


def _local_or_hub_files(entry: str, settings: DataSettings) -> list[DataFile]:
    path = Path(os.path.expanduser(entry))
    if path.is_dir():
        return _folder_files(path, settings)
    if path.is_file():
        return [DataFile(str(path), path)]
    if path.exists():
        raise DFlashError(f"--data {entry} is a pipe or device, and data is read twice; save it to a file")
    if glob.has_magic(entry):
        return _glob_files(entry, path, settings)

    hub_id = _HUB_ID.fullmatch(entry)
    # A mistyped path has the form of a Hub id too. Its suffix, or a folder of that name, gives it away.
    if not hub_id or _DATA_NAME.search(hub_id["name"]) or Path(path.parts[0]).is_dir():
        raise DFlashError(f"--data {entry} is not a file; give a file, a folder, a glob or a Hub id such as OWNER/NAME")
    config = hub_id["config"] or settings.data_config
    split = hub_id["split"] or settings.data_split
    return _dataset_files(hub_id["name"], hub_id["revision"], config, split)


def _glob_files(entry: str, pattern: Path, settings: DataSettings) -> list[DataFile]:
    matches = [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
    if not matches:
        raise DFlashError(f"--data {entry} matches no file; check the pattern")
    root = _before_wildcards(str(pattern)) or "."
    outputs = Outputs(root, settings)
    matched_files = _without_outputs([path for path in matches if path.is_file()], outputs, entry)
    paths = _data_among(matched_files, entry, extra_suffix=".txt")
    if not paths:
        paths = matched_files  # none is named like data, so the user must mean these very files
    files = [DataFile(str(path), path) for path in paths]
    if "**" not in entry:  # which has already looked inside the folders
        for folder in filter(Path.is_dir, matches):
            if not outputs.has_folder(folder.relative_to(root)):
                files += _folder_files(folder, settings)
    return files


def _folder_files(folder: Path, settings: DataSettings) -> list[DataFile]:
    if is_saved_dataset(folder):
        return [DataFile(name, Path(name)) for name in saved_split_files(folder, settings.data_split)]
    visible = [path for path in folder.rglob("*") if not _is_hidden(path.relative_to(folder)) and path.is_file()]
    paths = _without_outputs(sorted(visible), Outputs(str(folder), settings), str(folder))
    if not settings.data_config and not settings.data_split:
        return [DataFile(str(path), path) for path in _data_among(paths, str(folder))]
    if len(paths) == len(visible):
        return _dataset_files(str(folder.absolute()), None, settings.data_config, settings.data_split)
    return _split_among(paths, folder, settings)


def _split_among(paths: list[Path], folder: Path, settings: DataSettings) -> list[DataFile]:
    """Show `datasets` only these files of the folder, as links. It would take a store's `train` folder for a split."""
    with tempfile.TemporaryDirectory() as temporary:
        links = Path(temporary).resolve() / folder.resolve().name
        links.mkdir()
        for path in paths:
            link = links / path.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.absolute())
        try:
            addresses = split_addresses(str(links), None, settings.data_config, settings.data_split)
        except DFlashError as error:
            raise DFlashError(str(error).replace(str(links), str(folder))) from None
    return [_dataset_file(address.replace(str(links), str(folder.resolve()))) for address in addresses]


def _without_outputs(paths: list[Path], outputs: Outputs, entry: str) -> list[Path]:
    ours = {path for path in paths if outputs.has_file(path)}
    _note_passed_over(entry, ours, "that dflash-offline wrote")
    return [path for path in paths if path not in ours]


def _note_passed_over(entry: str, files: Collection[Path | str], kind: str) -> None:
    if files:
        note(f"{entry}: passing over {len(files):,} files {kind}, such as {min(files)}")


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _data_among(paths: list[Path], entry: str, extra_suffix: str | None = None) -> list[Path]:
    """Keep the files that are named like data. Mention the others, except those that come with any dataset."""
    data = []
    others = []
    for path in paths:
        if path.name in _METADATA_NAMES or _DOCUMENT_NAME.match(path.name):
            continue
        if _DATA_NAME.search(path.name) or path.suffix == extra_suffix:
            data.append(path)
        else:
            others.append(path)
    if data:
        _note_passed_over(entry, set(others), "of other kinds")
    return data


def _dataset_files(name: str, revision: str | None, config: str | None, split: str | None) -> list[DataFile]:
    return [_dataset_file(address) for address in split_addresses(name, revision, config, split)]


def _dataset_file(address: str) -> DataFile:
    on_hub = _HUB_ADDRESS.fullmatch(address)
    if on_hub:
        return DataFile(f"{on_hub['name']}/{on_hub['path']}", address, on_hub["commit"])
    return DataFile(address, address if "://" in address else Path(address))
