from dflash_extract.engines.runner import EngineOptions as EngineOptions  # noqa: F401, E402  # SHIM
