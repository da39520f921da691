from dflash_train.data.selection import open_stores as open_stores  # SHIM
