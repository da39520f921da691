"""The store's format, and reading it. `dflash_extract.store` writes it.

It reaches files through `storage`.
"""
