from dflash_extract.masks.adapt import Warn as Remark  # noqa: F401, E402  # SHIM
from dflash_extract.masks.adapt import adapt_message as adapt_message  # noqa: F401, E402  # SHIM
