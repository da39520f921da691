from dflash_shared.storage.sealed import from_json as from_json  # noqa: F401, E402  # SHIM
from dflash_shared.storage.sealed import to_json as to_json  # noqa: F401, E402  # SHIM
