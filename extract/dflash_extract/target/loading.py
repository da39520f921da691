from dflash_extract.checkpoint.loading import load_model as load_model  # noqa: F401, E402  # SHIM
