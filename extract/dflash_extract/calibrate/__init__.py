"""Measures a sample of the states, and fits the codec's tables to it, before any shard is written."""
