"""`dflash-train report`: compares the runs of a sweep, or several drafters, in a table, a CSV file and an HTML page.

`gather` collects the scores, `compare` makes tables of them, and `write` is the command.
"""
