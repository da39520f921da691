from dflash_extract.tokenise.pool import encode_and_count as encode_and_tally  # noqa: F401, E402  # SHIM
