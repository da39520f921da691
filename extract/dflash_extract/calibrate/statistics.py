from dflash_extract.calibrate.sample import measure_states as measure_states  # SHIM
