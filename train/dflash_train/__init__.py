"""Stage two: train drafters from a store alone. The interfaces are `dflash-train` and `api`."""
