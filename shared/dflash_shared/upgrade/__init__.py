"""Opens what earlier releases stored, `stores` and `runs`, so that no other code needs to know of format versions."""

from dflash_shared.upgrade.runs import KEPT_ON_RESUME as KEPT_ON_RESUME  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import incomplete_sharded_optimizer as incomplete_sharded_optimizer  # noqa: F401, E402, E501  # SHIM
from dflash_shared.upgrade.runs import optimizer_files as optimizer_files  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import read_sharded_optimizer as read_sharded_optimizer  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import unrecorded_files as unrecorded_files  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import upgrade_checkpoints as upgrade_checkpoints  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import upgraded_config as upgraded_config  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import upgraded_metrics as upgraded_metrics  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import upgraded_record as upgraded_record  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import upgraded_run as upgraded_run  # noqa: F401, E402  # SHIM
