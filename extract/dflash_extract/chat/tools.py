from dflash_extract.conversations.types import Call as Call  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.types import Tools as Tools  # noqa: F401, E402  # SHIM
