from dflash_extract.conversations.columns import NO_SOURCE as NO_NAME  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.columns import SOURCE_KEY as SAVED_NAME  # noqa: F401, E402  # SHIM
from dflash_extract.conversations.columns import source_of as source_of  # noqa: F401, E402  # SHIM
from dflash_extract.inputs.sources import Entry as Entry  # noqa: F401, E402  # SHIM
