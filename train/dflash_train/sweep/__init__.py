"""`dflash-train sweep`: trains and evaluates variants of a run over seeds, for ablations and hyperparameter searches.

`file` reads the TOML, `plan` turns it into jobs, `runner` starts them, and `folder` holds the results.
"""
