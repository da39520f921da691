from dflash_train.readable import readable_bench as readable_bench  # noqa: F401, E402  # SHIM
