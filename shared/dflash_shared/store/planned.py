from dflash_shared.store.reader import open_planned as open_planned  # noqa: F401, E402  # SHIM
from dflash_shared.store.records import PLANNED_FILE as PLANNED_FILE  # noqa: F401, E402  # SHIM
from dflash_shared.store.records import read_planned as read_planned  # noqa: F401, E402  # SHIM
