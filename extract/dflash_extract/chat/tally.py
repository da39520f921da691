from dflash_extract.tokenise.counts import counting_records as tallying  # noqa: F401, E402  # SHIM
