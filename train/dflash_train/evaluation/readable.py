from dflash_train.readable import readable as readable  # noqa: F401, E402  # SHIM
