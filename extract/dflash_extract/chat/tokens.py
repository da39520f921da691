from dflash_extract.conversations.types import Tokens as Tokens  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.types import as_integers as whole_numbers  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.types import require_in_vocabulary as require_in_vocabulary  # noqa: F401, E402  # SHIM
