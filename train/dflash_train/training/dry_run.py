"""`dflash-train run --dry-run`: check the settings as a run would, and say what it would cost."""

from dflash_shared.store.reader import open_store
from dflash_train.runtime.placement import planned_device, worker_count
from dflash_train.settings import TrainSettings
from dflash_train.training.account import Account, account
from dflash_train.training.opening import note_raised_train_vocab
from dflash_train.training.resolve import resolve
from dflash_train.training.trackers import require_trackers
from dflash_train.training.warm_start import starting_drafter


def planned_account(asked: TrainSettings) -> Account:
    """Return the account of a new run with these settings. Nothing is written, and `--device cuda` needs no GPU."""
    require_trackers(asked)
    store = open_store(asked.store)
    start = starting_drafter(asked, store)
    init_shape = start.config if start else None
    settings = resolve(asked, store, init_shape)
    workers = worker_count(asked, lambda: settings.rows_per_step)
    device = planned_device(asked, workers)
    note_raised_train_vocab(settings, store)
    return account(store, settings, device, workers)
