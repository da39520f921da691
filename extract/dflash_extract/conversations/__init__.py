"""Records -> conversations in OpenAI's format, whichever API or trainer wrote them. Start at `columns.parse_record`.

Each converter lists the fields that it used. The user is warned of all other fields, so no converter needs
to guess at a key that it does not know. This package knows nothing of chat templates or tokenizers.
"""
