from dflash_extract.engines.runner import Runner as Runner  # noqa: F401, E402  # SHIM
from dflash_extract.engines.runner import AS_PUBLISHED as AS_PUBLISHED  # noqa: F401, E402  # SHIM
