from dflash_extract.conversations.messages import read_messages as read_messages  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.types import Message as Message  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.types import Served as Served  # noqa: F401, E402  # SHIM
