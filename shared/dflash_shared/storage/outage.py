from dflash_shared.storage.retry import is_waiting as is_waiting  # noqa: F401, E402  # SHIM
