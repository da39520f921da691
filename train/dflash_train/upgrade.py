from dflash_shared.upgrade.runs import earlier_sweep_runs as earlier_sweep_runs  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import match_earlier_run as match_earlier_run  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import upgraded_scores as upgraded_scores  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.runs import warn_of_earlier_runs as warn_of_earlier_runs  # noqa: F401, E402  # SHIM
