from dflash_extract.conversations.fields import Unread as Unread  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.fields import unread_warning as unread  # noqa: F401, E402  # SHIM
