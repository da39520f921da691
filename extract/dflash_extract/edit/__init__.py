"""Edits finished stores without the target, for `convert` and `remove`.

`choice` says which documents stay, `subset` places them in shards, and `copying` makes those shards from the old ones.
"""
