"""The messages of trial conversations, which are rendered to see what a chat template does.

Their texts are nonsense that no template contains and none would alter, so each can be looked for in the output.
"""

from dflash_extract.chat.messages import Message
from dflash_extract.chat.tools import Call

USER_TEXT = "Qzq1Qzq"
ANSWER_TEXT = "Qzq2Qzq"  # also the name of the function that CALL calls
OTHER_TEXT = "Qzq3Qzq"  # for whatever else a trial looks for
REASONING_TEXT = "Qzq4Qzq"
ARGUMENT_TEXT = "Qzq5Qzq"
# Some templates write a call's id in place of its name, and others insist on nine letters or digits.
CALL_ID = "Qzq6Qzq00"

USER = Message("user", USER_TEXT)
ANSWER = Message("assistant", ANSWER_TEXT)
CALL = Message("assistant", "", calls=(Call(ANSWER_TEXT, {"key": ARGUMENT_TEXT}, CALL_ID),))
RESULT = Message("tool", OTHER_TEXT, name=ANSWER_TEXT, call_id=CALL_ID)

TOOL = {
    "type": "function",
    "function": {"name": "tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}
