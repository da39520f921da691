"""Writes a store: `shards` computes the states, `arrays` encodes them as Zarr files, and `writer` commits the files.

`dflash_shared.store` defines the format and reads it.
"""
