from dflash_train.run.folder import find_store as find_store  # SHIM
