"""Recognises what a row is, by the names of its columns: a conversation, plain text, or tokens.

    {"messages": [...]}                          a Conversation, in OpenAI's or ShareGPT's spelling
    {"instruction": "Hi", "output": "Hello."}    a Conversation of two messages
    {"text": "Once upon a time"}                 a str
    {"input_ids": [5, 6], "loss_mask": [0, 1]}   Tokens

A column's *meaning* is a key of `rows.COLUMNS`. Both "instruction" and "question" mean "prompt", for instance.
A column that has no place in the row's kind is left unread, and `reading` names it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from dflash_extract.chat.messages import Message, as_entries, messages_of
from dflash_extract.chat.pairs import Columns, as_text, prompt_messages, with_answer_columns, with_system
from dflash_extract.chat.reading import Reading, columns_flag
from dflash_extract.chat.switches import read_truth
from dflash_extract.chat.tokens import Tokens, read_token_row
from dflash_extract.chat.tools import Tools, read_tools
from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.naming import SAVED_NAME, is_answer_row
from dflash_extract.inputs.rows import COLUMNS, Unusable, structured
from dflash_extract.settings import DataSettings

_TEXT_KINDS = {"messages", "prompt", "text", "turns"}
_KINDS = {"input_ids", *_TEXT_KINDS}  # the meanings that decide what kind of row it is
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Conversation:
    """A row's messages, with all else that the chat template is given."""

    messages: list[Message]
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    is_pair: bool = False  # just a prompt and a completion, which can do without a template
    follow_ups: tuple[str, ...] = ()  # the user's later turns, each of which waits for an answer to the one before

    def unanswered(self) -> "Conversation":
        """Return the conversation without its closing answers, ready for the target to give its own."""
        messages = list(self.messages)
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if all(message.role == "system" for message in messages):
            raise Unusable("no message to answer", "add a user message")
        return replace(self, messages=messages)


Shape = Conversation | Tokens | str


def recognise(values: dict[str, Any], settings: DataSettings, remark: Callable[[str], None] | None = None) -> Shape:
    """Read a row as the first kind that fits, and `remark` on all in it that was not read."""
    reading = Reading(settings, remark)
    row = reading.open(values, "row")
    shape = _read_shape(row, reading)
    _read_provenance(row)
    if settings.source_column and (source := row.at(settings.source_column)):
        source.read()
    reading.name_unread()
    return shape


def _read_shape(row: Field, reading: Reading) -> Shape:
    columns = _columns_by_meaning(row, reading)
    if _is_token_row(columns, row):
        return _read_tokens(columns, row)
    for name in _MEDIA_COLUMNS:
        media = row.find(name)
        if media and structured(media.read()):
            raise Unusable("images, audio or video", "only text can be used")

    has_prompt = "prompt" in columns and ("completion" in columns or "text" not in columns)
    if "messages" in columns or has_prompt:
        return _read_conversation(columns, row, reading)
    if "text" in columns:
        reading.plain_text = columns["text"]
        return as_text(columns["text"].read(), "text")
    if "turns" in columns:
        return _read_conversation(columns, row, reading)
    raise _no_known_columns(row)


def _columns_by_meaning(row: Field, reading: Reading) -> Columns:
    """Key the row's columns by meaning. A name that `--columns` maps replaces the usual names for that meaning."""
    columns = {}
    for meaning, path in reading.mapping.items():
        column = row.at(path) if meaning in COLUMNS else None
        if column:
            columns[meaning] = column
    mapped_columns = list(columns.values())
    # A mapped column says what kind of row this is, whatever else the row has.
    kind_is_mapped = not _KINDS.isdisjoint(columns)

    for meaning, usual_names in COLUMNS.items():
        if meaning in reading.mapping or (kind_is_mapped and meaning in _KINDS):
            continue
        free_names = usual_names
        if mapped_columns:
            free_names = tuple(name for name in usual_names if row.find(name) not in mapped_columns)
        column = row.find(*free_names)
        if column:
            columns[meaning] = column

    # Alpaca's "input" adds to the prompt. It is the prompt if it has only an output beside it, or holds messages.
    lacks_prompt = "prompt" not in columns and "prompt" not in reading.mapping and not kind_is_mapped
    if lacks_prompt and "input" in columns:
        is_request = _KINDS.isdisjoint(columns) and as_entries(columns["input"].value)
        if "completion" in columns or is_request:
            columns["prompt"] = columns.pop("input")
    return columns


def _is_token_row(columns: Columns, row: Field) -> bool:
    """Ids that come without a mask give way to any text in the row."""
    if "input_ids" not in columns:
        return False
    return "loss_mask" in columns or row.find("labels") is not None or _TEXT_KINDS.isdisjoint(columns)


def _read_tokens(columns: Columns, row: Field) -> Tokens:
    ids = columns["input_ids"].read()
    attention_mask = row.take("attention_mask")
    if "loss_mask" in columns:
        return read_token_row(ids, columns["loss_mask"].read(), None, attention_mask)
    return read_token_row(ids, None, row.take("labels"), attention_mask)


def _read_conversation(columns: Columns, row: Field, reading: Reading) -> Conversation:
    # The tools come first, since their schemas say which arguments a call can have.
    tools = read_tools(columns["tools"].read(), reading) if "tools" in columns else None
    opening = columns.get("messages") or columns.get("prompt") or columns["turns"]
    is_prompt = opening is columns.get("prompt")
    user_turns = _user_turns(columns)
    if user_turns:
        opening.read()
        messages = [Message("user", user_turns[0])]
    elif is_prompt:
        messages = prompt_messages(columns, reading)
    else:
        messages = messages_of(opening.read(), reading)
    if len(user_turns) < 2:  # otherwise nobody can say which turn an answer belongs to
        messages = with_answer_columns(messages, columns, reading, is_prompt=is_prompt)
    messages = with_system(messages, columns, reading)
    _read_repeats(columns, messages)

    has_system = any(message.role == "system" for message in messages)
    return Conversation(
        messages,
        tools=tools,
        options=_template_options(row, reading.settings),
        is_pair=is_prompt and not has_system and len(messages) <= 2 and len(user_turns) < 2,
        follow_ups=tuple(user_turns[1:]),
    )


def _user_turns(columns: Columns) -> list[str]:
    """Return the texts of a row that lists only what the user says, as MT-Bench does, or else an empty list."""
    if "messages" in columns:
        return []
    # Text that spells a list may be a prompt in its own right, but it cannot be `turns`.
    turns = columns["prompt"].value if "prompt" in columns else structured(columns["turns"].value)
    if isinstance(turns, list) and all(isinstance(turn, str) for turn in turns) and not as_entries(turns):
        return turns
    return []


def _read_repeats(columns: Columns, messages: list[Message]) -> None:
    """Many data sets repeat a message in a column of its own, and nothing of that is lost."""
    for meaning in ("system", "prompt", "input", "completion"):
        column = columns.get(meaning)
        if column and any(message.content == column.value for message in messages):
            column.read()


def _read_provenance(row: Field) -> None:
    """`generate` writes these columns. The store records the first two, and a rerun reads the third."""
    if is_answer_row(row.value):
        row.take("sampling")
        row.take(SAVED_NAME)
        origin = row.find("origin")
        if origin and origin.find("hash"):
            origin.read()


def _template_options(row: Field, settings: DataSettings) -> dict[str, Any]:
    """Merge the options of the flag, the row's `enable_thinking` and its `chat_template_kwargs`. The later wins."""
    row_options = structured(row.take("chat_template_kwargs") or {})
    if not isinstance(row_options, dict):
        raise Unusable("chat_template_kwargs is not an object", 'write {"name": value}')
    options = dict(settings.chat_template_kwargs or {})
    thinking = read_truth(row.find("enable_thinking"))
    if thinking is not None:
        options["enable_thinking"] = thinking
    return options | {name: value for name, value in row_options.items() if value is not None}  # Arrow adds nulls


def _no_known_columns(row: Field) -> Unusable:
    names = ", ".join(repr(name) for name in row.value) or "none"
    cure = "give it messages, a prompt and a completion, text, or input_ids, or map them with --columns"
    for column in row.members().values():
        flag = columns_flag(column)
        if flag and "messages=" in flag:
            cure = f"name its messages with {flag}"
    return Unusable("no known columns", cure, f"the row has {names:.100}")
