"""Reading an export's model card as a user does."""

from markdown_it import MarkdownIt


def code_by_section(card, **placeholders):
    """Return each heading's code block, with its placeholders replaced."""
    blocks = {}
    tokens = MarkdownIt().parse(card)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = tokens[index + 1].content
        elif token.type == "fence":
            blocks[title] = token.content
            for name, value in placeholders.items():
                blocks[title] = blocks[title].replace(name, str(value))
    return blocks
