from dflash_extract.engines.startup import note_other_kernels as note_other_kernels  # noqa: F401, E402  # SHIM
from dflash_extract.engines.startup import require_same_rounding as require_same_rounding  # noqa: F401, E402  # SHIM
from dflash_extract.engines.startup import require_same_states as require_same_states  # noqa: F401, E402  # SHIM
