from dflash_train.run.checkpoints import MODEL as MODEL  # SHIM
from dflash_train.run.checkpoints import _write_record as _write_record  # SHIM
from dflash_train.run.checkpoints import folder_of as folder_of  # SHIM
from dflash_train.run.checkpoints import is_not_optimizer as is_not_optimizer  # SHIM
from dflash_train.run.checkpoints import latest_intact as latest_whole  # noqa: F401  # SHIM
from dflash_train.run.checkpoints import read_tensors as read_tensors  # SHIM
from dflash_train.run.checkpoints import record_of as record_of  # SHIM
from dflash_train.run.checkpoints import steps_of as steps_of  # SHIM
from dflash_train.run.checkpoints import write_tensors as write_tensors  # SHIM
