from dflash_shared.storage.local import make_subfolder as make_subfolder  # noqa: F401, E402  # SHIM
from dflash_shared.storage.local import restrict as restrict  # noqa: F401, E402  # SHIM
