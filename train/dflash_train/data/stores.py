"""Opening the stores of a run: `--store`, and then each `--add-store`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_train.settings import TrainSettings


def open_stores(
    settings: TrainSettings, ids: Sequence[str] = (), opener: Callable[[Path | str], Store] = open_store
) -> list[Store]:
    """Open them all, `--store` first. With an id for each, they are as they were when they had it."""
    stores = [opener(path) for path in (settings.store, *(settings.add_store or ()))]
    require_addable(stores[0], stores[1:])
    if not ids:
        return stores
    return [store.as_of(store_id) for store, store_id in zip(stores, ids, strict=True)]


def require_addable(store: Store, added: Sequence[Store]) -> None:
    seen = {store.ids[0]}
    for other in added:
        if store.manifest.target.has_weights(other.manifest.target.fingerprint) is False:
            raise DFlashError(
                f"--add-store {other.path} holds the states of other weights than {store.path}; "
                f"extract its data with {store.manifest.target.model}"
            )
        if other.ids[0] in seen:
            raise DFlashError(f"--add-store {other.path} is a store that the run has already; give each once")
        seen.add(other.ids[0])


def as_they_were(stores: Sequence[Store], ids: Sequence[str]) -> list[Store]:
    """Leave out what was appended to each store since it had one of these ids. Other stores stay whole."""
    pinned = []
    for store in stores:
        had = [store_id for store_id in store.ids if store_id in ids]
        pinned.append(store.as_of(had[0]) if had else store)
    return pinned
