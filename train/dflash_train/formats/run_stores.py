"""Finding the stores that a run was trained on. A path may have come to stand for another store, so ids decide."""

from contextlib import suppress
from pathlib import Path

from dflash_shared.errors import DFlashError
from dflash_shared.settings import read_toml
from dflash_shared.storage.local import is_remote
from dflash_shared.store.reader import Store, open_store
from dflash_train.formats.run_folder import SETTINGS_FILE, RunInfo


def find_store(run: str | Path, info: RunInfo, store_id: str, fix: str) -> Store:
    """Open one of the run's stores, with all that has been appended since. `fix` ends the error if it is gone."""
    number = info.store_ids.index(store_id)
    paths = info.store_paths[number : number + 1]
    with suppress(DFlashError, LookupError):
        # The path as it was given still holds if the run and the store were moved together.
        config = read_toml(f"{run}/{SETTINGS_FILE}")
        given = [config["store"], *config.get("add_store", ())][number]
        paths.append(given)
        if not is_remote(given) and not is_remote(run):
            paths += [str(folder / given) for folder in Path(run).resolve().parents]

    for path in dict.fromkeys(paths):
        with suppress(DFlashError):
            store = open_store(path)
            if store_id in store.ids:
                return store
    where = f"at {paths[0]}" if paths else f"with the id {store_id}"
    raise DFlashError(f"{run} was trained on a store {where}, which cannot be opened or has been replaced; {fix}")
