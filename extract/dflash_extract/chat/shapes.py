from dflash_extract.conversations.columns import parse_record as recognise  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.types import Conversation as Conversation  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.types import Example as Shape  # noqa: F401, E402  # SHIM
