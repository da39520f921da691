from dflash_shared.store.layout import TokenFormat as RowFormat  # noqa: F401, E402  # SHIM
from dflash_shared.store.layout import split_arrays as split_arrays  # noqa: F401, E402  # SHIM
