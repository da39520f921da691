"""The second step of extraction: measure a sample of the hidden states, and fit the codec's tables to it.

`sample` draws the documents and measures their states, `fitting` has the mathematics of each codec's tables, and
`coding` decides which codec and which tables a part of a store gets.
"""
