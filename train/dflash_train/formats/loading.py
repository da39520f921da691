from dflash_train.weights.loading import SavedDrafter as SavedDrafter  # noqa: F401, E402  # SHIM
from dflash_train.weights.loading import load_drafter as load_drafter  # noqa: F401, E402  # SHIM
