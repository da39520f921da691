from dflash_extract.engines.vllm.runner import VllmRunner as VllmTarget  # noqa: F401, E402  # SHIM
