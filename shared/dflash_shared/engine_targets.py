from dflash_shared.engines import Family as Family  # noqa: F401, E402  # SHIM
from dflash_shared.engines import RELEASES as RELEASES  # noqa: F401, E402  # SHIM
from dflash_shared.engines import architectures_of as architectures_of  # noqa: F401, E402  # SHIM
