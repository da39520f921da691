from dflash_train.drafter.model import add_local_attention as add_local_attention  # noqa: F401, E402  # SHIM
