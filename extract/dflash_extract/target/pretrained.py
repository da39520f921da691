from dflash_extract.checkpoint.pretrained import PretrainedTarget as PretrainedTarget  # noqa: F401, E402  # SHIM
