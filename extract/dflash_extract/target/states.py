from dflash_extract.engines.runner import States as States  # noqa: F401, E402  # SHIM
from dflash_extract.engines.runner import require_finite as require_finite  # noqa: F401, E402  # SHIM
