from dflash_train.run.resolve import drafter_config as drafter_config  # SHIM
from dflash_train.run.resolve import layer_sizes as layer_sizes  # SHIM
from dflash_train.run.resolve import resolve as resolve  # SHIM
