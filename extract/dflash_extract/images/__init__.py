"""Images in conversations. Only `files` and `processor` need Pillow, and only once they meet an image.

1. `files` reads an image from a record, a path or a URL. Within a message's text it is then a data URL.
2. `processor` asks the target's own processor for the tokens that stand for it.
3. `keys` writes its hash into those tokens, so that all which compares tokens also compares images.
4. `pending` keeps it beside the unfinished store, from where the workers load it.
"""
