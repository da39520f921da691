"""The one exception that users are meant to see."""

_MAX_REASON_CHARACTERS = 200


class DFlashError(Exception):
    """An error that the user can fix. Its message is one sentence that gives the cause and the cure."""


def reason(error: BaseException) -> str:
    """Cut another library's error down to a clause that fits inside one of our sentences."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    first_sentence = lines[0].split(". ")[0].rstrip(".")
    return first_sentence[:_MAX_REASON_CHARACTERS]
