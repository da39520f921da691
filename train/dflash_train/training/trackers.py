from dflash_train.training.metrics import require_trackers as require_trackers  # SHIM
