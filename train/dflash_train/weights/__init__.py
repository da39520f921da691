"""A drafter's weights and config.json on disk, in the layouts that engines and other trainers use.

`published` writes those layouts, `foreign` reads them, and `loading` turns a run or an export into a `Drafter`.
"""
