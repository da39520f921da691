"""What both stages share: the store, settings and the terminal. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dflash_shared.errors import DFlashError

if TYPE_CHECKING:
    from dflash_shared.store.reader import Document, Store, open_store

__all__ = ["DFlashError", "Document", "Store", "open_store"]


def __getattr__(name: str) -> Any:
    # The reader's names are imported on first use, because it imports torch and `--help` should not wait for that.
    if name in __all__:
        return getattr(import_module("dflash_shared.store.reader"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
