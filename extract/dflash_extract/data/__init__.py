"""From the files that users have to documents: sources, rows, conversations, and then tokens with masks."""
