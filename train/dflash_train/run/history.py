from dflash_train.run.folder import History as History  # noqa: F401, E402, RUF100  # SHIM
from dflash_train.run.folder import Stage as Stage  # noqa: F401, E402, RUF100  # SHIM
from dflash_train.run.folder import read_history as read_history  # noqa: F401, E402, RUF100  # SHIM
