from dflash_train.run.history import DataInfo as DataInfo  # SHIM
from dflash_train.run.history import History as History  # SHIM
from dflash_train.run.history import Stage as Stage  # SHIM
from dflash_train.run.history import read_history as read_history  # SHIM
