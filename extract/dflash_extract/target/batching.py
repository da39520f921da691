from dflash_extract.engines.batching import default_batch_tokens as default_batch_tokens  # noqa: F401, E402  # SHIM
