"""Recognises what a record is by the names of its columns, and joins those that hold the pieces of a conversation.

    {"messages": [...]}                          a Conversation
    {"instruction": "Hi", "output": "Hello."}    a Conversation of two messages
    {"text": "Once upon a time"}                 a str
    {"input_ids": [5, 6], "loss_mask": [0, 1]}   Tokens

A column's *kind* is a key of `COLUMN_ALIASES`: both "instruction" and "question" are of the kind "prompt".
"""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from dflash_extract.conversations.fields import Context, Field, Used, value_of
from dflash_extract.conversations.messages import (
    MEDIA_FIX,
    are_typed_parts,
    as_boolean,
    as_objects,
    convert_finish_reason,
    convert_messages,
    convert_text,
    message_entries,
    role_of,
)
from dflash_extract.conversations.tools import as_list, convert_calls, convert_tools
from dflash_extract.conversations.types import (
    SYSTEM_ROLES,
    Conversation,
    Message,
    ReadImage,
    Tokens,
    Warn,
    as_integers,
    images_of,
    inline_image,
)
from dflash_extract.images.files import reference_in
from dflash_extract.inputs.records import COLUMN_ALIASES, Record, Unusable, folded, is_ignored, structured
from dflash_extract.settings import DataSettings

Columns = dict[str, Field]  # a record's columns by kind

SOURCE_KEY = "source"  # the column in which `generate` keeps a record's source
NO_SOURCE = "nothing in --source-column, so the record is named after its --data"

_TEXT_KINDS = {"messages", "prompt", "text", "turns"}
_MAIN_KINDS = {"input_ids", *_TEXT_KINDS}  # those that decide what a record is
_MEDIA_COLUMNS = ("audio", "audios", "video", "videos")
_MARK = "<image>"


def parse_record(
    values: dict[str, Any],
    settings: DataSettings,
    warn: Warn = lambda _text: None,
    read_image: ReadImage | None = None,
    placeholder: int | None = None,
) -> Conversation | Tokens | str:
    """Convert a record as the first form that fits, and `warn` of all in it that was not used.

    placeholder: the target's image token. Token ids that lack it have no use for a column of images.
    """
    context = Context(settings, warn)
    context.read_image = read_image or context.read_image
    record = Field(values)
    columns = _columns_by_kind(record, context)
    media = [column for name, column in record.members().items() if folded(name) in _MEDIA_COLUMNS]
    has_images = "images" in columns and not is_ignored(columns["images"].path, settings)
    images = as_list(structured(columns["images"].value) or []) if has_images else []
    context.images = dict(enumerate(map(reference_in, images)))

    example: Conversation | Tokens | str
    # Token ids that come without a mask give way to any text.
    if "input_ids" in columns and ("loss_mask" in columns or record.find("labels") or _TEXT_KINDS.isdisjoint(columns)):
        example, used = _convert_tokens(columns, record)
        if context.images and placeholder in example.ids:
            example = replace(example, images=[context.image() for _ in images])
            used.append(columns["images"])
    elif filled := [column.path for column in media if structured(column.value)]:
        raise Unusable(f"a column of {folded(filled[0])[:5]}", MEDIA_FIX)
    elif "text" in columns and "messages" not in columns and not {"prompt", "completion"} <= set(columns):
        if context.images:
            raise Unusable("images beside plain text", "give messages, or a prompt and a completion")
        example, used = _as_text(columns["text"].value, "text"), [columns["text"], *media]
    elif not _TEXT_KINDS.isdisjoint(columns):
        example, used = _convert_conversation(columns, record, context)
        # A column of images that is there but empty has lost those that the messages mark.
        has_column = bool(images) or ("images" not in columns and not {"image", "images"}.isdisjoint(values))
        example = _with_images(example, context, has_column)
        if 0 < len(context.images) < len(images):
            raise Unusable("an image without its mark", "give one <image> or image part for each, or none")
        used += media if context.images else [*media, columns.get("images")]
    else:
        names = ", ".join(map(repr, values)) or "none"
        fix = "give it messages, a prompt and a completion, text, or input_ids, or map them with --columns KIND=PATH"
        raise Unusable("no known columns", fix, f"it has {names:.100}")

    if settings.source_column:
        used.append(record.at(settings.source_column))
    if _is_from_generate(values):  # the store records the first two, and a rerun of `generate` reads the third
        origin = record.find("origin")
        used += [record.find("sampling"), record.find(SOURCE_KEY), origin if origin and origin.find("hash") else None]
    context.warn_of_unread(record, used, "column")
    return example


def source_of(record: Record, values: dict[str, Any], settings: DataSettings, warn: Warn) -> str:
    """Name a record's source: by `--source-column`, or as the user named its `--data`, or as `generate` did."""
    name = value_of(Field(values).at(settings.source_column)) if settings.source_column else None
    if isinstance(name, str | int | float) and str(name).strip():
        return str(name).strip()
    if isinstance(values.get(SOURCE_KEY), str) and _is_from_generate(values) and not record.is_source_named:
        return values[SOURCE_KEY]
    if settings.source_column:
        warn(NO_SOURCE)
    return record.source


def _is_from_generate(values: dict[str, Any]) -> bool:
    return isinstance(values.get("sampling"), dict) and "model" in values["sampling"]


def _columns_by_kind(record: Field, context: Context) -> Columns:
    """A name that `--columns` maps replaces the aliases of its kind."""
    mapped = {kind: record.at(path) for kind, path in context.mapping.items() if kind in COLUMN_ALIASES}
    columns = {kind: column for kind, column in mapped.items() if column}
    taken = list(columns.values())
    main_is_mapped = not _MAIN_KINDS.isdisjoint(columns)  # then that says what the record is, whatever else it has

    for kind, aliases in COLUMN_ALIASES.items():
        if kind in mapped or (main_is_mapped and kind in _MAIN_KINDS):
            continue
        if taken:
            aliases = tuple(alias for alias in aliases if record.find(alias) not in taken)
        if column := record.find(*aliases):
            columns[kind] = column

    # Alpaca's "input" adds to the prompt. It is the prompt if it has only an output beside it, or holds messages.
    if "input" in columns and "prompt" not in columns and "prompt" not in mapped and not main_is_mapped:
        is_request = _MAIN_KINDS.isdisjoint(columns) and as_objects(columns["input"].value)
        if "completion" in columns or is_request:
            columns["prompt"] = columns.pop("input")
    return columns


def _convert_tokens(columns: Columns, record: Field) -> tuple[Tokens, Used]:
    ids = as_integers(columns["input_ids"].value, "input_ids")

    def per_token(column: Field, name: str) -> np.ndarray:
        numbers = as_integers(column.value, name)
        if len(numbers) != len(ids):
            detail = f"{len(ids)} input_ids but {len(numbers)} {name} values"
            raise Unusable(f"{name} and input_ids differ in length", "give one value for each token", detail)
        return numbers

    if mask_column := columns.get("loss_mask"):
        mask = per_token(mask_column, "loss_mask")
        wrong = mask[(mask != 0) & (mask != 1)]
        if len(wrong) > 0:
            raise Unusable("loss_mask is not 0s and 1s", "use 1 for supervised tokens", f"it holds {wrong[0]}")
    elif mask_column := record.find("labels"):
        labels = per_token(mask_column, "labels")
        mask = labels != -100  # the label that transformers' loss ignores
        if (labels[mask] != ids[mask]).any():
            raise Unusable("labels differ from input_ids", "give them unshifted, with -100 where there is no loss")
    else:
        raise Unusable("input_ids without a loss_mask or labels", "give one 0 or 1 for each token id")

    # Padding is found by the attention mask and never by its id, which is often that of the stop token.
    if attention_mask := record.find("attention_mask"):
        is_real = per_token(attention_mask, "attention_mask") != 0
        ids, mask = ids[is_real], mask[is_real]
    return Tokens(ids, mask.astype(bool)), [columns["input_ids"], mask_column, attention_mask]


def _convert_conversation(columns: Columns, record: Field, context: Context) -> tuple[Conversation, Used]:
    # The tools come first, since their schemas say which arguments a call can have.
    tools = convert_tools(value_of(columns.get("tools")))
    functions = [tool["function"] for tool in tools or () if isinstance(tool.get("function"), dict)]
    context.tool_schemas = {str(function.get("name")): function.get("parameters") for function in functions}

    opening = columns.get("messages") or columns.get("prompt") or columns["turns"]
    used = [opening, columns.get("tools")]
    # A record may list only what the user says, as MT-Bench does. Text that spells a list may be a prompt, though.
    turns = opening.value if "prompt" in columns or "messages" in columns else structured(opening.value)
    are_texts = isinstance(turns, list) and all(isinstance(turn, str) for turn in turns) and not as_objects(turns)
    follow_ups: list[str] = []
    if are_texts and turns and "messages" not in columns:
        messages, follow_ups = [Message("user", turns[0])], turns[1:]
    elif _opens_with_prompt(columns):
        messages = _convert_prompt(columns, used, context)
    else:
        messages = convert_messages(opening.value, context)

    if not follow_ups:  # with several turns of the user, nobody can say which one an answer belongs to
        if "completion" in columns:
            messages = _add_completion(messages, columns, used, context)
        messages = _add_answer_columns(messages, columns, used, context)
    if "system" in columns:
        messages = _add_system(messages, columns["system"], used, context)
    # Many datasets repeat a message in a column of its own, and nothing of that is lost.
    texts = [message.content for message in messages]
    repeats = [columns.get(kind) for kind in ("system", "prompt", "input", "completion")]
    used += [column for column in repeats if column and column.value in texts]

    # The template's options are the flag's, then the record's `enable_thinking`, then its own kwargs. The later wins.
    options = dict(context.settings.chat_template_kwargs or {})
    kwargs, thinking = record.find("chat_template_kwargs"), record.find("enable_thinking")
    if as_boolean(thinking) is not None:
        options["enable_thinking"] = as_boolean(thinking)
        used.append(thinking)
    own_options = structured(value_of(kwargs) or {})
    if not isinstance(own_options, dict):
        raise Unusable("chat_template_kwargs is not an object", 'write {"name": value}')
    options |= {name: value for name, value in own_options.items() if value is not None}  # Arrow adds nulls

    has_system = any(message.role == "system" for message in messages)
    is_pair = _opens_with_prompt(columns) and not has_system and len(messages) <= 2 and not follow_ups
    return Conversation(messages, tools, options, is_pair, tuple(follow_ups)), [*used, kwargs]


def _opens_with_prompt(columns: Columns) -> bool:
    return "prompt" in columns and columns.get("messages") in (None, columns["prompt"])


def _convert_prompt(columns: Columns, used: Used, context: Context) -> list[Message]:
    """Convert the prompt, with Alpaca's history before it and its input after it."""
    if entries := message_entries(columns["prompt"].value, context):
        messages = convert_messages(entries, context)
        if "completion" in columns:  # then the answers within the prompt are only context
            messages = [replace(message, supervised=False) for message in messages]
        return messages

    text = _column_text(columns["prompt"].value, "prompt", context)
    if "input" in columns:
        text += "\n\n" + _as_text(columns["input"].value, "input")
    history = structured(columns["history"].value) if "history" in columns else []
    if as_objects(history):
        messages = convert_messages(history, context)
    elif isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        turns = [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
        messages = [Message(role, _as_text(said, "history")) for role, said in turns]
    else:
        raise Unusable("history is not a list of pairs", "write [[prompt, answer], ...]")
    used += [columns.get("input"), columns.get("history")]
    return [*messages, Message("user", text)]


def _add_completion(messages: list[Message], columns: Columns, used: Used, context: Context) -> list[Message]:
    # Some logs end their messages with an empty answer, and hold the real one in this column.
    prompt = messages[:-1] if len(messages) > 1 and messages[-1] == Message("assistant", "") else messages
    value = columns["completion"].value
    # Beside messages, a completion counts if the user mapped it, or if it can be the answer that they lack.
    if "completion" in context.mapping:
        is_missing = prompt[-1].role != "assistant" or prompt[-1].content != value
    else:
        objects = [value] if isinstance(value, dict) else as_objects(value)
        are_messages = bool(objects) and all(role_of(entry, context) for entry in objects)
        is_missing = prompt[-1].role != "assistant" and (_is_text(value) or are_messages)
    if not is_missing and not _opens_with_prompt(columns):
        return messages
    used.append(columns["completion"])

    if entries := message_entries(value, context):
        completion = convert_messages(entries, context)
        if role_of(entries[0], context) in ("assistant", "function_call", "tool"):
            return prompt + completion
        if joined := _without_repeated_prompt(prompt, completion):
            return joined
        context.warn("a completion that holds another conversation than the prompt's, read after it")
        if not isinstance(value, str):  # JSON text stays text
            return prompt + completion
    return [*prompt, Message("assistant", _column_text(value, "completion", context))]


def _without_repeated_prompt(prompt: list[Message], completion: list[Message]) -> list[Message] | None:
    """Join a prompt and a completion that holds it again, as `chosen` does in preference data. Else return None."""
    turns = [message for message in prompt if message.role not in SYSTEM_ROLES]
    systems = [message for message in prompt if message.role in SYSTEM_ROLES]
    said = [(message.role, message.content.strip()) for message in completion]
    asked = [(message.role, message.content.strip()) for message in turns]
    for start in range(len(completion)):
        end = start + len(asked)
        if asked and said[start] == asked[0] and said[start:end] == asked:
            missing_systems = [message for message in systems if (message.role, message.content.strip()) not in said]
            # The prompt says which of its answers are only context.
            repeated = [
                replace(again, supervised=again.supervised and first.supervised)
                for first, again in zip(turns, completion[start:end], strict=True)
            ]
            return missing_systems + completion[:start] + repeated + completion[end:]
    return None


def _add_answer_columns(messages: list[Message], columns: Columns, used: Used, context: Context) -> list[Message]:
    """Give the last answer the calls, the reasoning and the finish reason that have columns of their own."""
    *earlier, last = messages
    if "tool_calls" in columns and not last.calls:
        calls = convert_calls(columns["tool_calls"].value, context)
        used.append(columns["tool_calls"])
        if last.role == "assistant":
            last = replace(last, calls=calls)
        elif calls:
            earlier, last = messages, Message("assistant", "", calls=calls)
    if last.role != "assistant":
        return messages

    # The column is not used if it only says whether the answer reasons, or if the answer has other reasoning.
    reasoning = value_of(columns.get("reasoning"))
    if isinstance(reasoning, str) and folded(reasoning) not in ("on", "off", "true", "false"):
        if not last.reasoning and "</think>" not in last.content:
            last = replace(last, reasoning=reasoning)
        if reasoning.strip() in last.reasoning + last.content:
            used.append(columns["reasoning"])
    if "finish_reason" in columns and convert_finish_reason(columns["finish_reason"], used, context):
        last = replace(last, is_truncated=True)
    return [*earlier, last]


def _add_system(messages: list[Message], column: Field, used: Used, context: Context) -> list[Message]:
    """Put the system prompt first. A system message of the record's own wins, unless the user mapped the column."""
    if messages[0].role == "system" and "system" not in context.mapping:
        return messages
    if isinstance(column.value, dict) and not are_typed_parts(column.value):  # a message, or Gemini's systemInstruction
        used.append(column.matching("role", "system"))
        column = column.find("content", "parts") or column

    # A table holds typed parts as JSON text, which a system prompt, unlike an answer, never is in its own right.
    value = structured(column.value) if are_typed_parts(structured(column.value)) else column.value
    if not _is_text(value) and not (isinstance(value, list) and all(isinstance(line, str) for line in value)):
        return messages
    text = convert_text(value, context)
    used.append(column)
    is_there = messages[0].role in SYSTEM_ROLES and messages[0].content == text
    return messages if is_there else [Message("system", text), *messages]


def _with_images(conversation: Conversation, context: Context, has_column: bool) -> Conversation:
    """Put the images of a record's column into its messages, where `<image>` marks their places.

    Without marks or image parts, the images open the user's first message. Without a column, a mark is text.
    """
    count = len(conversation.messages)
    turns = [*conversation.messages, *(Message("user", text) for text in conversation.follow_ups)]
    marked = [n for n, turn in enumerate(turns) if has_column and turn.role != "assistant" and _MARK in turn.content]
    if context.images and not marked and not images_of(turns):
        marked = [next((n for n, turn in enumerate(turns) if turn.role == "user"), 0)]
        first, marks = turns[marked[0]], _MARK * len(context.images)
        turns[marked[0]] = replace(first, content=marks + first.content, parts=first.parts and (marks, *first.parts))
    for number in marked:
        turn = turns[number]
        parts = [re.sub(_MARK, lambda _: inline_image(context.image()), text) for text in turn.parts or [turn.content]]
        turns[number] = replace(turn, content="\n".join(parts), parts=turn.parts and tuple(parts))

    answers = [turn.regenerated or turn for turn in turns if turn.role == "assistant"]
    if images_of(answers + [Message("assistant", answer.reasoning) for answer in answers if answer.reasoning]):
        raise Unusable("an image in an answer", "give images only in the other turns")
    if not images_of(turns):
        return conversation
    follow_ups = tuple(turn.content for turn in turns[count:])
    return replace(conversation, messages=turns[:count], follow_ups=follow_ups, is_pair=False)  # it needs the template


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float) or are_typed_parts(value)


def _column_text(value: Any, kind: str, context: Context) -> str:
    if are_typed_parts(value):
        return convert_text(value, context)
    if isinstance(value, list) and as_objects(value):
        context.warn(f"a {kind} that is a list of objects but not of messages, read as its JSON text")
        return json.dumps(value, ensure_ascii=False, default=str)
    return _as_text(value, kind)


def _as_text(value: Any, kind: str) -> str:
    if not isinstance(value, str | int | float):
        raise Unusable(f"{kind} is not text", "give it a string, or name one within it by a dotted path in --columns")
    return value if isinstance(value, str) else json.dumps(value)
