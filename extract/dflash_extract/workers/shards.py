from dflash_extract.write.shards import ShardMaker as ShardMaker  # SHIM
