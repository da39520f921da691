from dflash_extract.engines.compiling import compiled as compiled  # noqa: F401, E402  # SHIM
