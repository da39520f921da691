from dflash_train.run.checkpoints import DOCUMENTS as DOCUMENTS  # SHIM
from dflash_train.run.checkpoints import INTERVAL as INTERVAL  # SHIM
from dflash_train.run.checkpoints import SCORE as SCORE  # SHIM
from dflash_train.run.checkpoints import chosen_step as chosen_step  # SHIM
