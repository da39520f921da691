from dflash_train.weights.published import to_published as to_published  # noqa: F401, E402  # SHIM
