from dflash_shared.upgrade.stores import can_share_prefixes as can_share_prefixes  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.stores import document_tables as document_tables  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.stores import given_name as given_name  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.stores import is_earlier as is_earlier  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.stores import require_same_places as require_same_places  # noqa: F401, E402  # SHIM
from dflash_shared.upgrade.stores import stored_split as stored_split  # noqa: F401, E402  # SHIM
