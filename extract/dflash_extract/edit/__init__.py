"""Edits finished stores without the target, for `convert` and `remove`. Start at `subset`."""
