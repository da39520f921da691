"""Follows one row while the target answers it in this process, and makes its row of the answer file.

Most rows need one answer, and become a row of tokens. A row with follow-ups needs one after each of the user's turns.
It becomes messages that carry their token ids, as a server's do, since a template may rewrite the earlier answers.
"""

from dataclasses import replace
from typing import Any

from dflash_extract.chat.encoder import Encoded, Encoder
from dflash_extract.chat.messages import Message
from dflash_extract.generate.conversation import as_context, conversation_row, prompt_hash
from dflash_extract.inputs.rows import Unusable
from dflash_shared.terminal import note


class OneAnswer:
    """A prompt that needs one answer. `prompt` holds the ids that await it, and is empty afterwards."""

    def __init__(self, prompt: list[int], source: str) -> None:
        self.prompt = prompt
        self.source = source
        self.row: dict[str, Any] = {}

    def add_answer(self, answer: list[int]) -> None:
        self.row = {"input_ids": self.prompt + answer, "loss_mask": [0] * len(self.prompt) + [1] * len(answer)}
        self.prompt = []

    def is_answered_by(self, row: dict[str, Any]) -> bool:
        if "input_ids" not in row:
            return False
        answer_start = row["loss_mask"].index(1)
        return row["input_ids"][:answer_start] == self.prompt


class SeveralAnswers:
    """A conversation with follow-ups. `prompt` holds the ids that await an answer, and is empty after the last."""

    def __init__(self, encoded: Encoded, encoder: Encoder) -> None:
        assert encoded.conversation
        self.prompt: list[int] = encoded.documents[0].ids.tolist()
        self.source = encoded.source
        self._encoder = encoder
        self._place = encoded.row.place
        self._conversation = encoded.conversation.unanswered()  # as far as it has come
        self._origin = {"hash": prompt_hash(self._conversation)}
        self._written = [as_context(message) for message in self._conversation.messages]

    @property
    def row(self) -> dict[str, Any]:
        return conversation_row(self._origin, self._written, self._conversation)

    def add_answer(self, answer: list[int]) -> None:
        pretrained = self._encoder.pretrained
        has_ended = answer[-1] in pretrained.stop_ids
        text = pretrained.tokenizer.decode(answer[:-1] if has_ended else answer, skip_special_tokens=True)
        self._written.append(
            {
                "role": "assistant",
                "content": text,
                "finish_reason": "stop" if has_ended else "length",
                "token_ids": answer,
                "prompt_token_ids": self.prompt,
            }
        )
        self.prompt = []
        if self._conversation.follow_ups:
            self._ask_follow_up(Message("assistant", text))

    def is_answered_by(self, row: dict[str, Any]) -> bool:
        if row.get("origin") != self._origin:
            return False
        first_answer = row["messages"][len(self._written)]
        return first_answer["prompt_token_ids"] == self.prompt

    def _ask_follow_up(self, answer: Message) -> None:
        follow_ups = self._conversation.follow_ups
        question = Message("user", follow_ups[0])
        messages = [*self._conversation.messages, answer, question]
        self._conversation = replace(self._conversation, messages=messages, follow_ups=follow_ups[1:], is_pair=False)
        try:
            document = self._encoder.prompt_document(self._conversation, lambda _remark: None)
        except Unusable as fault:
            note(f"warning: {self._place}: its last {len(follow_ups)} turns are left out: {fault.explained}")
            return
        self._written.append(as_context(question))
        self.prompt = document.ids.tolist()


Dialogue = OneAnswer | SeveralAnswers


def dialogue_of(encoded: Encoded, encoder: Encoder) -> Dialogue:
    if encoded.conversation and encoded.conversation.follow_ups:
        return SeveralAnswers(encoded, encoder)
    return OneAnswer(encoded.documents[0].ids.tolist(), encoded.source)
