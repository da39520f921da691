from dflash_train.optim.optimizers import matrix_names as matrix_names  # SHIM
