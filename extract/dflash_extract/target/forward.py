from dflash_extract.engines.transformers.runner import TransformersRunner as Target  # noqa: F401, E402  # SHIM
from dflash_extract.engines.runner import EngineOptions as Tuning  # noqa: F401, E402  # SHIM
