"""Turns each `--data` into a named source and its files: a path, glob, folder, dataset, store, Hub id or URL.

The `datasets` library is only asked which files make up a split. We read those ourselves, because its loaders would
force one schema on all records. It is imported only where needed, since that is slow.
"""

import functools
import glob
import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

from dflash_extract.settings import DataSettings, GenerateSettings
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.location import PARTIAL, Location, is_remote
from dflash_shared.storage.s3_mirror import for_reading
from dflash_shared.store import layout
from dflash_shared.store.layout import Manifest
from dflash_shared.store.reader import manifest_files
from dflash_shared.store.sources import stem
from dflash_shared.terminal import note

_DATA_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|arrow|feather|csv|tsv)(\.(gz|bz2|xz|zstd?|lz4))?$|\.zip$", re.I)
_METADATA_NAME = re.compile(r"README|LICEN[SC]E|(dataset_infos?|dataset_dict|state)\.json$")
# OWNER/NAME@REVISION:CONFIG:SPLIT. A revision may have slashes, as refs/convert/parquet does, but git allows no colon.
_HUB_ID = re.compile(
    r"(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^\s:]+))?(?::(?P<config>[^:]*))?(?::(?P<split>[^:]+))?"
)
# A folder is ours if it has one of these files, with all these keys: a store, a run, a sweep and an export.
_FOLDER_MARKERS = {
    "zarr.json": (b'"dflash"', b'"zarr_format"'),
    "run.json": (b'"format_version"', b'"store_id"', b'"drafter"'),
    "sweep.json": (b'"format_version"', b'"judged_on"', b'"variants"'),
    "config.json": (b'"dflash_offline_format_version"',),
}


@dataclass(frozen=True)
class Entry:
    """One `--data`."""

    path: str
    name: str
    is_named: bool  # by the user


@dataclass(frozen=True)
class DataFile:
    """One file of the user's data, on this machine or on the Hub. A store counts as one file."""

    name: str  # as the user knows it
    place: Path | str  # a local path, or a Hub address that is pinned to a commit
    commit: str | None = None  # that commit
    entry: Entry | None = None  # the `--data` that gave it
    manifests: tuple[Manifest, ...] = ()  # if it is a store, those of its parts

    def open(self) -> IO[bytes]:
        if isinstance(self.place, Path):
            return self.place.open("rb")
        from datasets.utils.file_utils import xopen  # which retries a read that breaks off

        return xopen(self.place, "rb")

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the content. A pinned address stands for its content, which saves a second download."""
        if self.manifests:
            return hashlib.sha256(self.manifests[-1].id.encode()).hexdigest()
        if isinstance(self.place, str):
            return hashlib.sha256(self.place.encode()).hexdigest()
        with self.place.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def data_files(settings: DataSettings) -> Iterator[list[DataFile]]:
    """Give the files in the order named, each once. Those on S3 have a local copy until the block ends."""
    with ExitStack() as copies:
        by_place: dict[Path | str, DataFile] = {}
        for entry in named_entries(settings.data):
            path = entry.path
            files = _files_at(path, settings, copies)
            if not files:
                raise DFlashError(f"--data {path} matches no file of JSONL, JSON, Parquet, Arrow, CSV or TSV; give one")
            if isinstance(settings, GenerateSettings):
                # Earlier answers that lie beside the prompts are not more prompts. Alone, they are answered anew.
                starts = {file.name: _start(file.place, 64) for file in files if isinstance(file.place, Path)}
                answers = {name for name, start in starts.items() if start.startswith(b'{"sampling":{"model":')}
                if len(answers) < len(files):
                    files = [file for file in files if file.name not in answers]

            for file in files:
                place = file.place.resolve() if isinstance(file.place, Path) else file.place
                first = by_place.setdefault(place, replace(file, entry=entry)).entry
                if first and first != entry and entry.is_named:
                    note(f"warning: {file.name} is read once, for the source {first.name} and not for {entry.name}")
        yield list(by_place.values())


def local_paths(files: Sequence[DataFile]) -> list[Path | Location]:
    """Return the paths whose permissions an output must respect. A copy from S3 lies in a private folder."""
    stores = manifest_files(*(file.name for file in files if file.manifests))
    return [*stores, *(file.place for file in files if isinstance(file.place, Path))]


def joint_sha256(files: Sequence[DataFile], *, with_empty_files: bool = False) -> str:
    """Return one hash for these files in this order. Empty ones do not count: an `--unusable-list` may leave one."""
    hashes = [file.sha256 for file in files if with_empty_files or file.sha256 != hashlib.sha256().hexdigest()]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def is_same_data(files: Sequence[DataFile], sha256: str) -> bool:
    """Say whether these are the files that had this joint hash. Released stores counted the empty files too."""
    return sha256 in (joint_sha256(files), joint_sha256(files, with_empty_files=True))


def named_entries(data: Sequence[str]) -> list[Entry]:
    """Give each `--data` a name that no other has."""
    parsed = []
    for text in dict.fromkeys(data):
        # Split NAME=PATH, unless the text is a path as it stands, as `date=2024/part.parquet` may be.
        name, _, path = text.partition("=")
        first_folder = text.partition("/")[0]
        is_path = not path or "/" in name or not name.strip() or os.path.exists(first_folder) or glob.glob(first_folder)
        parsed.append(("", text) if is_path else (name.strip(), path))
    given = Counter(name for name, _ in parsed if name)
    for repeated, count in given.items():
        if count > 1:
            raise DFlashError(f"{count} --data are named {repeated}; name each apart, or give their folder or a glob")

    uses = given + Counter(_name_parts(path)[-1] for name, path in parsed if not name)
    taken = set(given)
    entries = []
    for given_name, path in parsed:
        parts = _name_parts(path)
        name = parts[-1] if uses[parts[-1]] == 1 else "/".join(parts[-2:])
        name = given_name or (path if name in taken else name)
        taken.add(name)
        entries.append(Entry(path, name, is_named=bool(given_name)))
    return entries


def _name_parts(path: str) -> list[str]:
    """Return a path's folders and its stem, without wildcards. So a glob goes by its last part that has a name."""
    path = os.path.expanduser(path)
    path = os.path.abspath(path) if os.path.exists(path) else re.sub(r"(?<=\w)[@:](?!//).*", "", path)  # OWNER/NAME
    *parents, last = PurePosixPath(path).parts or ["data"]
    names = [*parents, stem(last)]
    if not os.path.exists(path):
        names = [re.sub(r"[*?]|\[.*?\]", "", name).strip("-_.") for name in names]
    return [name for name in names if name.strip("/")] or ["data"]


def _files_at(address: str, settings: DataSettings, copies: ExitStack) -> list[DataFile]:
    """Return the files of one `--data`. Those on S3 are copied into folders that `copies` will delete."""
    if os.path.isdir(os.path.expanduser(address)) or (is_remote(address) and not _DATA_NAME.search(address)):
        store = Location.of_store(address)
        content = store.read(layout.NODE) or b""
        if all(key in content for key in _FOLDER_MARKERS[layout.NODE]):
            manifests = tuple(layout.read_manifest(part).manifest for part in layout.part_locations(store))
            return [DataFile(str(store), store.path, manifests=manifests)]
    if not is_remote(address):
        return _local_or_hub_files(address, settings)

    # Copy an object, a prefix or what a glob may match to this machine, and choose among the copies as usual.
    root = _before_wildcards(address)
    pattern = address.removeprefix(root)
    # Only the pattern's last part limits what is downloaded. All of it is applied to the copies.
    name_pattern = PurePosixPath(pattern.replace("**", "*")).name or "*"
    is_output = _output_finder(root, settings)

    def is_wanted(key: str) -> bool:
        path = PurePosixPath(key)
        may_match = any(each.match(name_pattern) for each in (path, *path.parents))  # a glob may match a folder
        return not key or (may_match and not is_output(path))  # with no key, `root` is itself an object

    copy = str(copies.enter_context(for_reading(root, None, is_wanted)))
    if not pattern and not os.path.exists(copy):  # all that is there is ours
        return []
    files = _local_or_hub_files(f"{glob.escape(copy)}/{pattern}" if pattern else copy, settings)
    return [DataFile(file.name.replace(copy, root.rstrip("/")), file.place) for file in files]


def _before_wildcards(pattern: str) -> str:
    """Return the folders that a pattern starts with, up to the first name that has a wildcard."""
    wildcard = re.search(r"[^/]*[*?\[]", pattern)
    return pattern[: wildcard.start()] if wildcard else pattern


def _local_or_hub_files(entry: str, settings: DataSettings) -> list[DataFile]:
    path = Path(os.path.expanduser(entry))
    if path.is_dir():
        return _folder_files(path, settings)
    if path.is_file():
        return [DataFile(str(path), path)]
    if glob.has_magic(entry):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
        root = _before_wildcards(str(path)) or "."
        is_output = _output_finder(root, settings)
        paths = [match for match in matches if match.is_file() and not is_output(match.relative_to(root))]
        # If none is named like data, the user must mean these very files.
        files = [DataFile(str(each), each) for each in _named_like_data(paths, entry, extra_suffix=".txt") or paths]
        for folder in filter(Path.is_dir, matches):  # ** has looked inside them already
            if "**" not in entry and not is_output(folder.relative_to(root), is_folder=True):
                files += _folder_files(folder, settings)
        return files

    hub_id = _HUB_ID.fullmatch(entry)
    # A mistyped path has the form of a Hub id too. Its suffix, or a folder of that name, gives it away.
    if not hub_id or _DATA_NAME.search(hub_id["name"]) or Path(path.parts[0]).is_dir():
        raise DFlashError(f"--data {entry} is not a file; give a file, a folder, a glob or a Hub id such as OWNER/NAME")
    config = hub_id["config"] or settings.data_config
    split = hub_id["split"] or settings.data_split
    return _split_files(hub_id["name"], hub_id["revision"], config, split)


def _folder_files(folder: Path, settings: DataSettings) -> list[DataFile]:
    if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
        with _using_datasets(str(folder), "give a folder that `save_to_disk` wrote") as datasets:
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        if isinstance(saved, datasets.DatasetDict):
            saved = saved[_chosen_split(list(saved), settings.data_split, str(folder))]
        return [_dataset_file(file["filename"]) for file in saved.cache_files]

    visible = [path for path in folder.rglob("*") if "/." not in f"/{path.relative_to(folder)}" and path.is_file()]
    is_output = _output_finder(str(folder), settings)
    paths = [path for path in sorted(visible) if not is_output(path.relative_to(folder))]
    if not settings.data_config and not settings.data_split:
        return [DataFile(str(path), path) for path in _named_like_data(paths, str(folder))]
    if len(paths) == len(visible):
        return _split_files(str(folder.absolute()), None, settings.data_config, settings.data_split)

    # `datasets` would take a store's `train` folder for a split, so it is shown only links to the user's files.
    with tempfile.TemporaryDirectory() as temporary:
        links = Path(temporary).resolve() / folder.resolve().name
        links.mkdir()
        for path in paths:
            link = links / path.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.absolute())
        try:
            files = _split_files(str(links), None, settings.data_config, settings.data_split)
        except DFlashError as error:
            raise DFlashError(str(error).replace(str(links), str(folder))) from None
    return [_dataset_file(str(file.place).replace(str(links), str(folder.resolve()))) for file in files]


def _named_like_data(paths: list[Path], entry: str, extra_suffix: str | None = None) -> list[Path]:
    """Keep the files that are named like data. Mention the others, except those that come with any dataset."""
    paths = [path for path in paths if not _METADATA_NAME.match(path.name)]
    data = [path for path in paths if _DATA_NAME.search(path.name) or path.suffix == extra_suffix]
    if data and (others := set(paths) - set(data)):
        note(f"{entry}: skipping {len(others):,} files of other kinds, such as {min(others)}")
    return data


def _split_files(name: str, revision: str | None, config: str | None, split: str | None) -> list[DataFile]:
    """Return the files of a split. `name` is a Hub id, or a folder that is laid out like a Hub dataset."""
    with _using_datasets(name, "check the id, --data-config and your login") as datasets:
        datasets.config.USE_PARQUET_EXPORT = False  # which would ask another service for sizes that are not used
        by_split = datasets.load_dataset_builder(name, config, revision=revision).config.data_files
    if not by_split:
        raise DFlashError(f"--data {name} is cached, but the Hub cannot be reached for its files; check the network")
    return [_dataset_file(address) for address in by_split[_chosen_split(list(map(str, by_split)), split, name)]]


def _chosen_split(present: list[str], asked: str | None, name: str) -> str:
    split = asked or (present[0] if len(present) == 1 else "train")
    if split not in present:
        raise DFlashError(f"--data {name} has no split {split}; give --data-split one of {', '.join(present)}")
    return split


def _dataset_file(address: str) -> DataFile:
    on_hub = re.fullmatch(r"hf://datasets/(?P<name>[^@]+)@(?P<commit>\w+)/(?P<path>.+)", address)
    if on_hub:
        return DataFile(f"{on_hub['name']}/{on_hub['path']}", address, on_hub["commit"])
    return DataFile(address, address if "://" in address else Path(address))


@contextmanager
def _using_datasets(name: str, fix: str) -> Iterator[Any]:
    """Give the `datasets` module, keep it quiet, and turn whatever it raises into one sentence of ours."""
    import datasets

    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # the Hub client and `datasets` raise kinds of their own
        # More than the first sentence is kept, since the later ones list what the user can choose from.
        clause = " ".join(str(error).split()).replace(". ", ", ").rstrip(".")[:400]
        raise DFlashError(f"--data {name} cannot be opened ({clause or reason(error)}); {fix}") from None


def _output_finder(root: str, settings: DataSettings) -> Callable[..., bool]:
    """Return `is_output(path, is_folder=False)`, which says whether one of our commands wrote a path below `root`.

    What the running command writes is known by its flags, even when it is half written. What other commands wrote is
    known by its content, since a user's files may have the same names. `root` is a folder or an `s3://` prefix.
    """
    places = filter(None, (getattr(settings, flag, None) for flag in ("store", "out", "unusable_list")))
    being_written = {_canonical(f"{place}{suffix}") for place in places for suffix in ("", PARTIAL)}

    @functools.cache
    def is_output(path: PurePath, *, is_folder: bool = False) -> bool:
        address = "/".join([root.rstrip("/"), *path.parts]) or "/"
        # The parents come first, so that the many folders within a store are never looked into.
        if (path.parts and is_output(path.parent, is_folder=True)) or _canonical(address) in being_written:
            return True
        if is_folder:
            remote = Location(address) if is_remote(address) else None
            for name, keys in _FOLDER_MARKERS.items():
                content = remote.read(name) if remote else _start(Path(address, name), 1 << 20)
                if content and all(key in content for key in keys):
                    return True
        if is_folder or is_remote(address):  # an object on S3 is not opened
            return False
        is_report = _start(Path(address), 64).startswith(b'"variant","measure",')
        return is_report or is_unusable_list(Path(address))

    return is_output


def is_unusable_list(file: Path) -> bool:
    first_line = _start(file, 4096).partition(b"\n")[0]
    return first_line.startswith(b'{"file": ') and b'"unusable": ' in first_line


def _start(file: Path, size: int) -> bytes:
    """Return a file's first bytes, or none if it cannot be read. If it is data, its reader will say why."""
    try:
        with file.open("rb") as opened:
            return opened.read(size)
    except OSError:
        return b""


def _canonical(place: str) -> str:
    return place.rstrip("/") if is_remote(place) else os.path.realpath(os.path.expanduser(place))
