from dflash_shared.storage.s3_mirror import ScratchFolder as ScratchFolder  # SHIM
