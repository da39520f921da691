"""Conversations to tokens and loss masks, by the target's own chat template and no per-model pattern.

An answer is the text that the template adds to the generation prompt, through its end-of-turn token.
"""

from dataclasses import dataclass
from typing import Any

import jinja2

from dflash_extract.checkpoint import Checkpoint
from dflash_extract.rows import Row
from dflash_shared.errors import reason


@dataclass(frozen=True)
class _Answer:
    """Character positions in a rendered conversation."""

    start: int
    content_end: int
    turn_end: int


def prompt_tokens(row: Row, checkpoint: Checkpoint) -> list[int]:
    """The conversation without its closing answer, ready for the target to answer."""
    messages = row.messages()
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise row.error("there is no message to answer; add a user message or remove the row")
    text = _render(row, messages, checkpoint, prompt=True)
    return checkpoint.tokenizer(text, add_special_tokens=False)["input_ids"]


def supervised_tokens(row: Row, checkpoint: Checkpoint) -> list[tuple[list[int], list[bool]]]:
    """Tokens and mask for each of a conversation's documents.

    There is one, unless the template rewrites earlier turns (by dropping their reasoning, say). Then
    a new one starts, so that each answer is supervised in the context in which it would be served.
    """
    messages = row.messages()
    documents = []
    text = ""
    answers: list[_Answer] = []
    for turn, message in enumerate(messages):
        if message["role"] != "assistant" or turn == 0:
            continue
        prompt = _render(row, messages[:turn], checkpoint, prompt=True)
        answered = _render(row, messages[: turn + 1], checkpoint, prompt=False)
        if not answered.startswith(prompt):
            raise row.error(
                "the chat template writes this answer without its own generation prompt; "
                "make token rows with `dflash-extract generate` or pass --chat-template"
            )
        if not answered.startswith(text):
            documents.append(_mark(text, answers, checkpoint))
            answers = []
        content = message["content"].strip()
        found = answered.find(content, len(prompt))
        answers.append(_Answer(len(prompt), found + len(content) if found >= 0 else len(prompt), len(answered)))
        text = answered
    return [*documents, _mark(text, answers, checkpoint)] if answers else []


def _mark(text: str, answers: list[_Answer], checkpoint: Checkpoint) -> tuple[list[int], list[bool]]:
    encoded = checkpoint.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    tokens, offsets = encoded["input_ids"], encoded["offset_mapping"]
    mask = [False] * len(tokens)
    for answer in answers:
        for index, (start, end) in enumerate(offsets):
            # A tokenizer that trims offsets gives white space no width.
            if max(end, start + 1) > answer.start and start < answer.turn_end:
                mask[index] = True
                if start >= answer.content_end and tokens[index] in checkpoint.stop_ids:
                    break
    return tokens, mask


def _render(row: Row, messages: list[dict[str, Any]], checkpoint: Checkpoint, *, prompt: bool) -> str:
    tokenizer, tools = checkpoint.tokenizer, row.fields.get("tools") or None
    if checkpoint.template is None:
        raise row.error(f"{checkpoint.name} has no chat template; pass --chat-template FILE or give token rows")
    try:
        text = tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=checkpoint.template_for(tools),
            add_generation_prompt=prompt,
            tokenize=False,
        )
        text.encode()  # half of a surrogate pair is valid JSON, and no tokenizer takes it
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise row.error(
            f"the chat template cannot render it ({reason(error)}); correct the row or the template"
        ) from None
    return text
