from dflash_train.sweep.plan import read_sweep as read_sweep  # noqa: F401, E402  # SHIM
