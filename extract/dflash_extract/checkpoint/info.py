from dflash_extract.checkpoint.pretrained import placeholder_tokens as placeholder_tokens  # SHIM
