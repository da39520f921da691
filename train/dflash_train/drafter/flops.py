from dflash_train.drafter.kinds import attention_flops as attention_flops  # noqa: F401, E402  # SHIM
from dflash_train.drafter.kinds import sequence_flops as row_flops  # noqa: F401, E402  # SHIM
