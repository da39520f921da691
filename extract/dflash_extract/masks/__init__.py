"""Turns messages into token ids and a loss mask, under any chat template. Start at `answers`.

Only the tokenizer and the template are used, never the target's weights or its name. Records that bring their own
token ids, such as those that `generate` writes, need none of this.
"""
