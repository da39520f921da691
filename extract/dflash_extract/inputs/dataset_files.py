"""Asks the `datasets` library which files make up a split of a Hub dataset or of a saved one.

We read those files ourselves, because its loaders would force one schema on all rows. It is imported only when needed,
since that is slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dflash_shared.errors import DFlashError, reason

_MAX_QUOTED_CHARACTERS = 400


def is_saved_dataset(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote this folder, with several splits or with one."""
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def saved_split_files(folder: Path, split: str | None) -> list[str]:
    """Return the paths of the Arrow files of a folder that `save_to_disk` wrote."""
    import datasets

    with _explaining_errors(str(folder), "give a folder that `save_to_disk` wrote"):
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    if isinstance(saved, datasets.DatasetDict):
        saved = saved[_chosen_split(list(saved), split, str(folder))]
    return [file["filename"] for file in saved.cache_files]


def split_addresses(name: str, revision: str | None, config: str | None, split: str | None) -> list[str]:
    """Return where a split's files are: `hf://` addresses for a Hub id, and paths for a folder laid out like one."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # which would ask another service for sizes that are not used
    with _explaining_errors(name, "check the id, --data-config and your login"):
        by_split = datasets.load_dataset_builder(name, config, revision=revision).config.data_files
    if not by_split:
        raise DFlashError(f"--data {name} is cached, but the Hub cannot be reached for its files; check the network")
    splits = [str(key) for key in by_split]
    return list(by_split[_chosen_split(splits, split, name)])


def _chosen_split(present: list[str], asked: str | None, name: str) -> str:
    if not asked and len(present) == 1:
        return present[0]
    split = asked or "train"
    if split not in present:
        raise DFlashError(f"--data {name} has no split {split}; give --data-split one of {', '.join(present)}")
    return split


@contextmanager
def _explaining_errors(name: str, cure: str) -> Iterator[None]:
    """Keep `datasets` quiet, and turn whatever it raises into one sentence of ours."""
    import datasets

    datasets.disable_progress_bars()
    try:
        yield
    except Exception as error:  # the Hub client and `datasets` raise kinds of their own
        # More than the first sentence is kept, since the later ones list what the user can choose from.
        one_line = " ".join(str(error).split())
        clause = one_line.replace(". ", ", ").rstrip(".")[:_MAX_QUOTED_CHARACTERS]
        raise DFlashError(f"--data {name} cannot be opened ({clause or reason(error)}); {cure}") from None
