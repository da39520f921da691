"""The layouts that engines load: writing ours, reading those of others, and what each engine makes of them."""
