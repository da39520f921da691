"""What a target is: its files, config, tokenizer and weights. Start at `pretrained`; `engines` runs what this loads."""
