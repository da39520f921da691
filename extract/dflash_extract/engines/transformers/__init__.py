"""The default engine: transformers, with packed sequences, a prefix cache and `torch.compile`. Start at `runner`."""
