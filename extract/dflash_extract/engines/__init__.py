"""Running the target, in transformers or in vLLM: tokens in, hidden states out. Start at `runner`."""
