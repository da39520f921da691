from dflash_train.evaluation.replay import Replayed as Replayed  # noqa: F401, E402  # SHIM
from dflash_train.evaluation.replay import replayable as replayable  # noqa: F401, E402  # SHIM
from dflash_train.evaluation.replay import spread as spread  # noqa: F401, E402  # SHIM
from dflash_train.evaluation.replay import with_trained_on as with_trained_on  # noqa: F401, E402  # SHIM
