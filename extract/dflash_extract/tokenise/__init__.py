"""Runs records through `conversations` and `masks`, for `run`, `preview` and `generate`. Start at `encoder`.

`pool` does that on all cores, and `counts` reports the records that were skipped or changed.
"""
