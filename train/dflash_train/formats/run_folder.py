from dflash_train.run.folder import VALIDATION_FILE as VALIDATION_FILE  # SHIM
from dflash_train.run.folder import RunInfo as RunInfo  # SHIM
from dflash_train.run.folder import parse_run as parse_run  # SHIM
from dflash_train.run.folder import read_run as read_run  # SHIM
from dflash_train.run.folder import run_at as run_at  # SHIM
