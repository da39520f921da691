from dflash_train.training.opening import Origin as Origin  # SHIM
