from dflash_train.evaluation.scores import contributions as contributions  # noqa: F401, E402  # SHIM
from dflash_train.evaluation.scores import estimate as estimate  # noqa: F401, E402  # SHIM
