from dflash_train.training.estimate import Trace as Trace  # SHIM
from dflash_train.training.estimate import tracing as tracing  # SHIM
