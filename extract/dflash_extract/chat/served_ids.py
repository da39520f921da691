"""Makes documents from the token ids that a server gave with its answers.

An answer's text often tokenises differently from how it was generated, so the ids are used as they are.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dflash_extract.chat.messages import Message
from dflash_extract.chat.tokens import Tokens, require_in_vocabulary, whole_numbers
from dflash_extract.chat.turn_ends import TurnEnds
from dflash_extract.inputs.rows import Unusable
from dflash_extract.target.pretrained import PretrainedTarget

_WORDS_CONSIDERED = 50


def documents_from_served_ids(
    answers: dict[int, Message],
    render_prompt: Callable[[int], np.ndarray],
    pretrained: PretrainedTarget,
    ends: TurnEnds,
) -> list[Tokens]:
    """Make a document of each answer, and merge it with the one before if that is the start of its prompt.

    `answers` is keyed by turn. `render_prompt` gives the ids of a turn's prompt where the server did not.
    """
    documents: list[Tokens] = []
    for turn, answer in answers.items():
        answer_ids = whole_numbers(answer.served.token_ids, "token_ids")
        if answer.served.prompt_token_ids:
            prompt_ids = whole_numbers(answer.served.prompt_token_ids, "prompt_token_ids")
        else:
            prompt_ids = render_prompt(turn)
        require_in_vocabulary(answer_ids, pretrained.vocab_size)
        _require_same_text(answer_ids, answer.content, pretrained.tokenizer)
        if ends.tags:  # the server may have run past the end of the turn
            answer_ids = answer_ids[: ends.length_through_tag(answer_ids.tolist())]

        ids = np.concatenate([prompt_ids, answer_ids])
        mask = np.arange(len(ids)) >= len(prompt_ids)
        if documents and np.array_equal(documents[-1].ids, prompt_ids[: len(documents[-1].ids)]):
            earlier = documents.pop()
            mask[: len(earlier.mask)] = earlier.mask
        documents.append(Tokens(ids, mask))
    return documents


def _require_same_text(ids: np.ndarray, content: str, tokenizer: Any) -> None:
    """Catch the ids of another tokenizer. One long word is compared, since a server strips markup from `content`."""
    words = re.findall(r"\w+", content)[:_WORDS_CONSIDERED]
    # Where a server has skipped a special token, the words on its two sides may have become one.
    decodings = (tokenizer.decode(ids, skip_special_tokens=skips) for skips in (False, True))
    if words and not any(max(words, key=len) in decoded for decoded in decodings):
        raise Unusable("token_ids that do not spell the answer", "give the --model that the server ran")
