"""Measures a sample of the states, and fits the codec's tables to it, before any shard is written.

`sample` draws the documents, `statistics` measures their states, and `fitting` makes the tables.
"""
