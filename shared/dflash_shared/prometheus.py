from dflash_shared.engines import counter_totals as counter_totals  # noqa: F401, E402  # SHIM
