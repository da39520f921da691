from dflash_extract.checkpoint.info import gpu_needs as gpu_needs  # noqa: F401, E402  # SHIM
