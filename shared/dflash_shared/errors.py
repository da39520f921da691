"""The one exception that users are meant to see."""


class DFlashError(Exception):
    """Bad input. The message is one sentence with the cause and the cure."""


def reason(error: BaseException) -> str:
    """Another library's error, cut down to a clause that fits in one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].split(". ")[0].rstrip(".")[:200] if lines else type(error).__name__
