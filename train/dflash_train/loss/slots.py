from dflash_train.loss.distances import Objective as Objective  # noqa: F401, E402  # SHIM
from dflash_train.loss.distances import Slots as Slots  # noqa: F401, E402  # SHIM
