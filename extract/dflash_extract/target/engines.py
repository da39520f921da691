from dflash_extract.engines.startup import open_target as open_target  # noqa: F401, E402  # SHIM
from dflash_extract.engines.startup import engine_devices as engine_devices  # noqa: F401, E402  # SHIM
from dflash_extract.engines.startup import require_usable_engine as require_usable_engine  # noqa: F401, E402  # SHIM
from dflash_extract.engines.startup import require_engine_args as require_engine_args  # noqa: F401, E402  # SHIM
