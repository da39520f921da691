from dflash_train.weights.loading import adapted_to_store as adapted_to_store  # noqa: F401, E402  # SHIM
from dflash_train.weights.loading import is_same_target as is_same_target  # noqa: F401, E402  # SHIM
from dflash_train.weights.loading import own_tables as own_tables  # noqa: F401, E402  # SHIM
from dflash_train.weights.loading import require_same_shape as require_same_shape  # noqa: F401, E402  # SHIM
