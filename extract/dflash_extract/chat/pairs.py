"""Makes messages of the columns that hold a piece of a conversation: a prompt, a completion, a system prompt and so on.

A prompt or a completion may be text or a list of messages. A table holds such a list as text too, so text is taken for
messages only if it can be nothing else:

    [{"role": "assistant", "content": "Hello."}]    one message
    [{"role": "manager", "name": "Ann"}]            an answer that is written in JSON
"""

import json
from dataclasses import replace
from typing import Any

from dflash_extract.chat.content import are_typed_parts, read_text
from dflash_extract.chat.messages import Message, as_entries, is_whole_message, messages_of, role_of, says_something
from dflash_extract.chat.reading import Reading
from dflash_extract.chat.switches import is_cut
from dflash_extract.chat.tools import read_calls
from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.rows import Unusable, folded, structured

Columns = dict[str, Field]  # a row's columns by meaning

_SYSTEM_ROLES = ("system", "developer")
_SWITCH_VALUES = ("on", "off", "true", "false")
_MIN_REPEATED_WORDS = 3  # a shorter prompt, such as "Hello", may well open its own answer


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    raise Unusable(f"{column} is not text", "give it a string, or name one within it by a dotted path in --columns")


def prompt_messages(columns: Columns, reading: Reading) -> list[Message]:
    """Read the prompt, with the history before it and the input after it."""
    prompt = columns["prompt"].read()
    entries = _message_entries(prompt, reading)
    if entries:
        # Where the row has a completion, the answers within its prompt are only context.
        is_context = "completion" in columns
        messages = messages_of(entries, reading)
        return [replace(message, supervised=False) if is_context else message for message in messages]
    texts = [_column_text(prompt, "prompt", reading)]
    if "input" in columns:
        texts.append(as_text(columns["input"].read(), "input"))
    return [*_history_messages(columns, reading), Message("user", "\n\n".join(texts))]


def with_answer_columns(
    messages: list[Message], columns: Columns, reading: Reading, *, is_prompt: bool
) -> list[Message]:
    """Add the completion, and give the last answer the row's calls, reasoning and finish reason."""
    completion = columns.get("completion")
    asking = messages[:-1] if _ends_on_placeholder(messages) else messages
    if completion and (is_prompt or _answers_messages(completion, asking, reading)):
        messages = _with_completion(asking, completion.read(), reading)
    if "tool_calls" in columns:
        messages = _with_calls(messages, columns["tool_calls"], reading)
    answer = messages[-1]
    if answer.role != "assistant":
        return messages
    if "reasoning" in columns:
        answer = _with_reasoning(answer, columns["reasoning"])
    if is_cut(columns.get("finish_reason"), is_mapped="finish_reason" in reading.mapping):
        answer = replace(answer, served=replace(answer.served, cut=True))
    return [*messages[:-1], answer]


def with_system(messages: list[Message], columns: Columns, reading: Reading) -> list[Message]:
    """Put the system prompt first. A system message of the row's own wins, unless the user named the column."""
    if "system" not in columns or (messages[0].role == "system" and "system" not in reading.mapping):
        return messages
    column = columns["system"]
    if isinstance(column.value, dict) and not _are_parts(column.value):  # a message, or Gemini's systemInstruction
        column.accept("role", "system")
        column = column.find("content", "parts") or column
    if isinstance(column.value, list) and all(isinstance(line, str) for line in column.value):
        text = read_text(column.read(), reading)
    elif _is_text(column.value):
        text = _column_text(column.read(), "system", reading)
    else:
        return messages
    if messages[0].role in _SYSTEM_ROLES and messages[0].content == text:
        return messages
    return [Message("system", text), *messages]


def _ends_on_placeholder(messages: list[Message]) -> bool:
    """Some logs end their messages with an empty answer, and hold the real one in a column."""
    return len(messages) > 1 and messages[-1] == Message("assistant", "")


def _with_calls(messages: list[Message], column: Field, reading: Reading) -> list[Message]:
    """Give the calls to the last answer, or make them one. The column stays unread if that answer has its own."""
    last = messages[-1]
    if last.calls:
        return messages
    calls = read_calls(column.read(), reading)
    if last.role == "assistant":
        return [*messages[:-1], replace(last, calls=calls)]
    return [*messages, Message("assistant", "", calls=calls)] if calls else messages


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float) or _are_parts(value)


def _are_parts(value: Any) -> bool:
    return are_typed_parts(value if isinstance(value, list) else [value])


def _column_text(value: Any, column: str, reading: Reading) -> str:
    """Read text that may come in typed parts. A table spells those as text, which only a system prompt never is."""
    if column == "system" and _are_parts(structured(value)):
        value = structured(value)
    if _are_parts(value):
        return read_text(value, reading)
    if as_entries(value) and isinstance(value, list):
        reading.remark(f"a {column} that is a list of objects but not of messages, read as its JSON text")
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, column)


def _message_entries(value: Any, reading: Reading) -> list[dict[str, Any]]:
    """Return the messages that a prompt or completion holds, or an empty list if it is text or other data."""
    entries = [value] if isinstance(value, dict) else as_entries(value)
    if not entries or _are_parts(entries):
        return []
    if isinstance(value, str) and not all(is_whole_message(entry, reading) for entry in entries):
        return []
    if all(role_of(entry, reading) for entry in entries):
        return entries
    if not isinstance(value, str):
        # A real list in which something is said is meant as messages, and reading it says what is wrong with it.
        return entries if isinstance(value, list) and any(says_something(each, reading) for each in entries) else []
    if all("role" in entry and says_something(entry, reading) for entry in entries):
        reading.remark("JSON like messages read as text, since a role is unknown; --roles would map it")
    return []


def _history_messages(columns: Columns, reading: Reading) -> list[Message]:
    if "history" not in columns:
        return []
    history = structured(columns["history"].read())
    if as_entries(history):
        return messages_of(history, reading)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Unusable("history is not a list of pairs", "write [[prompt, answer], ...]")
    messages = []
    for prompt, answer in history:
        messages.append(Message("user", as_text(prompt, "history")))
        messages.append(Message("assistant", as_text(answer, "history")))
    return messages


def _answers_messages(completion: Field, messages: list[Message], reading: Reading) -> bool:
    """Beside messages, a completion counts if the user named it, or if it can be the answer that they lack."""
    last = messages[-1]
    if "completion" in reading.mapping:
        return last.role != "assistant" or last.content != completion.value
    if last.role == "assistant":
        return False
    entries = [completion.value] if isinstance(completion.value, dict) else as_entries(completion.value)
    return _is_text(completion.value) or (bool(entries) and all(role_of(entry, reading) for entry in entries))


def _with_completion(prompt: list[Message], value: Any, reading: Reading) -> list[Message]:
    entries = _message_entries(value, reading)
    if entries and role_of(entries[0], reading) in ("assistant", "function_call", "tool"):
        return prompt + messages_of(entries, reading)
    if entries:
        completion = messages_of(entries, reading)
        whole = _without_repeated_prompt(prompt, completion)
        if whole:
            return whole
        if not isinstance(value, str):
            reading.remark("a completion that opens with other messages than the prompt, read after it")
            return prompt + completion
        reading.remark("a completion that spells another conversation in JSON, read as text")

    text = _column_text(value, "completion", reading)
    question = prompt[-1].content.strip()
    if text.lstrip().startswith(question) and len(question.split()) >= _MIN_REPEATED_WORDS:
        reading.remark("a completion that begins with its whole prompt, learned as it is")
    return [*prompt, Message("assistant", text)]


def _without_repeated_prompt(prompt: list[Message], completion: list[Message]) -> list[Message] | None:
    """Join a prompt and a completion that holds it again, as `chosen` does in preference data. Else return None."""
    turns = [message for message in prompt if message.role not in _SYSTEM_ROLES]
    systems = [message for message in prompt if message.role in _SYSTEM_ROLES]
    said = [_words(message) for message in completion]
    asked = [_words(message) for message in turns]
    for start in range(len(completion)):
        end = start + len(asked)
        if asked and said[start] == asked[0] and said[start:end] == asked:
            missing_systems = [message for message in systems if _words(message) not in said]
            # The prompt says which of its answers are only context.
            repeated = [
                replace(again, supervised=again.supervised and first.supervised)
                for first, again in zip(turns, completion[start:end], strict=True)
            ]
            return missing_systems + completion[:start] + repeated + completion[end:]
    return None


def _words(message: Message) -> tuple[str, str]:
    return message.role, message.content.strip()


def _with_reasoning(answer: Message, column: Field) -> Message:
    """The column stays unread if it only says whether the answer reasons, or if the answer has other reasoning."""
    reasoning = column.value
    if not isinstance(reasoning, str) or folded(reasoning) in _SWITCH_VALUES:
        return answer
    if not answer.reasoning and "</think>" not in answer.content:
        return replace(answer, reasoning=column.read())
    if reasoning.strip() in answer.reasoning + answer.content:
        column.read()
    return answer
