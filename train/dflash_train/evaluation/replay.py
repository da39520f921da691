"""Speculative decoding replayed on stored answers, without the target.

Where an answer is the target's own, verification accepts exactly the drafted tokens that match it. So drafting at
every possible anchor, in parallel, gives all that a decoder could meet, and `walk` then follows the decoder's path.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store.lookup import mask_of
from dflash_shared.store.reader import Store
from dflash_shared.target_head import Embedding, Head
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.finite import is_finite
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.documents import Replayed
from dflash_train.evaluation.matching import answer_spans, match_document
from dflash_train.evaluation.scores import TOP_K, DocumentScore

_SHORTEST_CONTEXT_GROUP = 256


@dataclass(frozen=True)
class VerifyingPass:
    """One verifying pass of the target."""

    anchor: int
    matched: int  # drafted tokens accepted
    left: int  # tokens of the answer after the anchor

    @property
    def produced(self) -> int:
        """The accepted tokens and the target's bonus token, if the answer has room for it."""
        return min(self.matched + 1, self.left)


def replay(
    drafter: Drafter,
    store: Store,
    documents: Sequence[Replayed],
    embedding: Embedding,
    head: Head,
    budgets: Sequence[int] = (),
    advance: Callable[[int], None] = lambda _: None,
    speculative_tokens: int | None = None,
    shorter_drafts: Sequence[int] = (),
) -> list[DocumentScore]:
    """Score the drafter on each document, with a chain of drafted tokens and with a tree of each of the budgets.

    Each of `shorter_drafts` is another number of speculative tokens, for which only the steps are counted.
    `head` is the target's. Raises `NotFinite` if the drafter's outputs are not finite.
    """
    layers = drafter.config.layers
    decoder = StateDecoder(store, layers, head.weight.device, control=drafter.config.control)
    head = drafter.own_head(head)

    def score_document(replayed: Replayed) -> DocumentScore:
        split, index = replayed.split, replayed.index
        document = store.read(split, index, layers)
        document = replace(document, loss_mask=mask_of(replayed.answers, len(document.tokens)))
        states = decoder.clean(document)
        if not is_finite(states):  # or the drafter would get the blame
            raise DFlashError(f"{split} document {index} of {store.path} has states that are not finite; extract anew")
        matches = match_document(drafter, document, states, embedding, head, budgets, speculative_tokens)
        steps = list(walk(document.loss_mask, matches.chain))
        tree_steps = {budget: len(list(walk(document.loss_mask, matches.trees[budget]))) for budget in budgets}
        source = store.manifest.sources[store.index(split)["source"][index]]
        scored = score(source.file, steps, tree_steps, matches.loss, matches.label_ranks)
        shorter_steps = {}
        for length in shorter_drafts:
            chain = match_document(drafter, document, states, embedding, head, speculative_tokens=length).chain
            shorter_steps[length] = len(list(walk(document.loss_mask, chain)))
        origin = {"source_name": document.source, "conversation": replayed.conversation}
        return scored.model_copy(update=origin | {"trained_on": replayed.trained_on, "shorter_steps": shorter_steps})

    scores = []
    for document in documents:
        scores.append(score_document(document))
        advance(1)
    return scores


def walk(loss_mask: Tensor, matched: list[int]) -> Iterator[VerifyingPass]:
    """Yield a decoder's steps through each supervised span. The span's first token comes with the prompt's pass."""
    for start, stop in answer_spans(loss_mask):
        anchor = start
        last = stop - 1
        while anchor < last:
            step = VerifyingPass(anchor, matched[anchor], left=last - anchor)
            yield step
            anchor += step.produced


def score(
    source: str, steps: list[VerifyingPass], tree_steps: dict[int, int], loss: float, label_ranks: np.ndarray
) -> DocumentScore:
    """Sum up one document. `loss` and `label_ranks` are those of its `Matches`."""
    reached = []
    accepted = []
    for slot in range(1, label_ranks.shape[1] + 1):
        reached.append(sum(step.left >= slot for step in steps))
        accepted.append(sum(step.matched >= slot for step in steps))
    has_label = label_ranks >= 0
    return DocumentScore(
        source=source,
        tokens=sum(step.produced for step in steps),
        steps=len(steps),
        tree_steps=tree_steps,
        reached=reached,
        accepted=accepted,
        loss=loss,
        sampled=has_label.sum(0).tolist(),
        within_top={k: (has_label & (label_ranks < k)).sum(0).tolist() for k in TOP_K},
        by_context=_by_context(steps),
    )


def _by_context(steps: list[VerifyingPass]) -> dict[int, tuple[int, int]]:
    """A step's context is the tokens before its anchor."""
    counts: dict[int, tuple[int, int]] = {}
    for step in steps:
        up_to = max(_SHORTEST_CONTEXT_GROUP, 2 ** (step.anchor - 1).bit_length())
        tokens, passes = counts.get(up_to, (0, 0))
        counts[up_to] = (tokens + step.produced, passes + 1)
    return counts
