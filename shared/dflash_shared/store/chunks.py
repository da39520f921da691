from dflash_shared.store.part import READ_ERRORS as FAILURES  # noqa: F401, E402  # SHIM
