"""`dflash-train report`: from a sweep or a run to a table, a CSV file and a page.

It reads scores and metrics, and never loads a drafter.
"""
