"""The store's format, and reading it. `dflash_extract` writes it, and files are reached through `storage`.

Start at `reader`. `layout` names the files, `records` says when they count as written, `part` reads their arrays, and
`codecs` decodes the hidden states.
"""
