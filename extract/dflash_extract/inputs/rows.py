from dflash_extract.inputs.records import Record as InputRow  # noqa: F401, E402  # SHIM
from dflash_extract.inputs.records import Unusable as Unusable  # noqa: F401, E402  # SHIM
from dflash_extract.inputs.records import is_ignored as is_ignored  # noqa: F401, E402  # SHIM
