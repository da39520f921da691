from dflash_extract.tokenise.encoder import Encoder as Encoder  # noqa: F401, E402  # SHIM
