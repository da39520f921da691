from dflash_extract.checkpoint.pretrained import placeholder_tokens as placeholder_tokens  # noqa: F401, E402  # SHIM
