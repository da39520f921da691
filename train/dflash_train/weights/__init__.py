"""A drafter's weights and config.json on disk, in the layouts that engines and other trainers use.

`published` writes and reads those layouts, and `loading` turns a run or an export into a `Drafter`.
"""
