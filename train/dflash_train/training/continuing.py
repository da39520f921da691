from dflash_train.run.continuing import with_earlier_stores as with_earlier_stores  # SHIM
