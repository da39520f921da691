"""The store: its format, and reading it. `dflash_extract.writer` writes it."""
