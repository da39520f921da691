from dflash_extract.engines.transformers.packing import is_packed_family as is_packed_family  # noqa: F401, E402  # SHIM
