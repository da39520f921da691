"""`dflash-train sweep`: variants of a run over seeds, from the file to the processes that train them.

It uses `training` and `evaluation` as a user would, and writes only the sweep's folder.
"""
