"""`dflash-train sweep`: trains and evaluates variants of a run over seeds, for ablations and hyperparameter searches.

`plan` turns the TOML file into jobs, `runner` starts them, and `folder` holds the results. `pilot` writes such
a file, to choose the anchor layers.
"""
