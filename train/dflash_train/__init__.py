"""Stage two: train drafters from a store alone. The interface is `dflash-train`."""
