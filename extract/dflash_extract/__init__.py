"""Stage one: run the target once and write the store. The interface is `dflash-extract`."""
