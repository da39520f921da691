from dflash_train.training.estimate import _prefetched_bytes as _prefetched_bytes  # SHIM
from dflash_train.training.estimate import _sharded_state_bytes as _sharded_state_bytes  # SHIM
from dflash_train.training.estimate import estimate as account  # noqa: F401  # SHIM
