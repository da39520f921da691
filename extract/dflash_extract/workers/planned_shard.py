from dflash_extract.write.shards import PlannedShard as PlannedShard  # SHIM
from dflash_extract.write.shards import read_planned_shard as read_planned_shard  # SHIM
