from dflash_train.drafter.model import BlockOutputs as BlockOutputs  # noqa: F401, E402  # SHIM
from dflash_train.drafter.model import LossInputs as LossInputs  # noqa: F401, E402  # SHIM
