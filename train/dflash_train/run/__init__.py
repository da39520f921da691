"""A run: its settings, resolved once, and its folder with the checkpoints, locally or on S3.

Training writes runs through this package. Evaluation, export, reports and sweeps read them.
"""
