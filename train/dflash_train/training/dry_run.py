"""`dflash-train run --dry-run`: check the settings as a run would, and say what it would cost."""

from contextlib import ExitStack

from dflash_shared.store.planned import open_planned
from dflash_train.data.stores import open_stores
from dflash_train.runtime.placement import planned_device, worker_count
from dflash_train.settings import TrainSettings
from dflash_train.training.account import Account, account
from dflash_train.training.continuing import with_earlier_stores
from dflash_train.training.float8 import require_float8
from dflash_train.training.opening import note_raised_train_vocab
from dflash_train.training.origin import Origin
from dflash_train.training.trackers import require_trackers


def planned_account(asked: TrainSettings) -> Account:
    """Return the account of a new run with these settings. Nothing is written, and `--device cuda` needs no GPU.

    The stores need only be planned.
    """
    require_trackers(asked)
    asked = with_earlier_stores(asked)
    stores = open_stores(asked, opener=open_planned)
    store = stores[0]
    with ExitStack() as held:
        settings, selection = Origin.open(asked, store, held).resolve(asked, stores)
    workers = worker_count(asked, lambda: settings.rows_per_step)
    device = planned_device(asked, workers)
    if asked.precision == "float8":
        require_float8(device)
    note_raised_train_vocab(settings, store)
    return account(store, settings, device, workers, selection)
