"""Variants of a run over seeds: the file, the plan, and the processes that carry it out."""
