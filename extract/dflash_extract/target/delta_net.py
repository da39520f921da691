from dflash_extract.engines.transformers.delta_net import delta_kernel as delta_kernel  # noqa: F401, E402  # SHIM
