from dflash_extract.masks.template import Template as Template  # noqa: F401, E402  # SHIM
