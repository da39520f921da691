from dflash_train.weights.loading import other_readings as other_readings  # noqa: F401, E402  # SHIM
