"""The store's format, and reading it. `dflash_extract.store` writes it, and files are reached through `storage`.

`layout` names the files, `records` says when they count as written, `codecs` encodes states, and `reader` reads them.
`conversations` says which data is the same, and `upgrade` works that out for stores of earlier formats.
"""
