from dflash_extract.engines.batching import MIN_SHARED_TOKENS as SHORTEST_SHARED  # noqa: F401, E402  # SHIM
from dflash_extract.engines.batching import MIN_BATCH_TOKENS as SHORTEST_CUT  # noqa: F401, E402  # SHIM
from dflash_extract.engines.batching import shared_length as shared_length  # noqa: F401, E402  # SHIM
from dflash_extract.engines.batching import OwnTokens as OwnRows  # noqa: F401, E402  # SHIM
from dflash_extract.engines.batching import make_batches as make_batches  # noqa: F401, E402  # SHIM
from dflash_extract.engines.batching import make_trees as make_trees  # noqa: F401, E402  # SHIM
from dflash_extract.engines.batching import Tree as Tree  # noqa: F401, E402  # SHIM
from dflash_extract.engines.batching import Batch as Batch  # noqa: F401, E402  # SHIM
