"""Speculative decoding replayed on stored answers, without the target.

Where an answer is the target's own, verification accepts exactly the drafted tokens that match it. So drafting at
every possible anchor, in parallel, gives all that a decoder could meet, and `walk` then follows the decoder's path.

Each answer counts once, however often the data repeats it. So a log that repeats its earlier turns scores the same as
its conversations given once each. `eval`, a run's validation and `bench` all choose their documents here.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from dflash_shared import conversations
from dflash_shared.errors import DFlashError
from dflash_shared.store import layout, lookup
from dflash_shared.store.reader import Store
from dflash_shared.target_head import Embedding, LMHead
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.finite import is_finite
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.matching import answer_spans, match_document
from dflash_train.evaluation.scores import TOP_K, DocumentScore
from dflash_train.run.folder import History

_SHORTEST_CONTEXT_GROUP = 256
Item = TypeVar("Item")


@dataclass(frozen=True)
class Replayed:
    split: str
    index: int
    conversation: int
    answers: np.ndarray  # those of its `layout.ANSWER`s that count
    trained_on: bool | None = None  # None if that is not known


def replayable(store: Store, split: str, limit: int | None = None, without: Collection[str] = ()) -> list[Replayed]:
    """Return the split's documents that have an anchor, or `limit` of them. `without` names sources to leave out."""
    ids = store.document_ids(split)
    splits = layout.SPLITS if split == "all" else (split,)
    indexes = [store.index(name) for name in splits]
    index = np.concatenate(indexes)
    answers = conversations.renumbered([store.answers(name) for name in splits], [len(each) for each in indexes])

    is_wanted = np.array([source.source_name not in without for source in store.manifest.sources])[index["source"]]
    answers = answers[is_wanted[answers["document"]]]
    answers = answers[~conversations.repeats(answers, index["supervised"])]
    with_anchor = np.unique(answers["document"][answers["end"] - answers["begin"] > 1]).tolist()
    linked = store.conversations(split).ids.tolist()
    chosen = spread(with_anchor, limit)
    return [Replayed(ids[n][0], ids[n][1], linked[n], lookup.answers_of(answers, n)) for n in chosen]


def spread(items: list[Item], limit: int | None) -> list[Item]:
    """Return at most `limit` of the items, evenly spaced."""
    if not limit or limit >= len(items):
        return items
    return [items[n * len(items) // limit] for n in range(limit)]


def with_trained_on(documents: Sequence[Replayed], store: Store, history: History) -> list[Replayed]:
    """Mark each document of whose conversation the drafter has been trained on any part."""
    is_trained = {}
    for split in {document.split for document in documents}:
        linked = store.conversations(split)
        by_key = linked.have_any(linked.keys["key"][history.has_trained_on(linked.keys["key"])])
        is_trained[split] = by_key | history.has_trained_on(store.index(split)["hash"])

    # Of a stage without hashes, only its stores' ids are known. It is taken to have seen all their training documents,
    # and none that they held out then. What was appended later may have been in another of its stores.
    known = dict.fromkeys(layout.SPLITS, len(store) if history.stages else 0)
    for stage in history.stages[: history.unhashed_stages]:
        ids = [store_id for store_id in stage.store_ids if store_id in store.ids]
        splits = store.as_of(ids[0]).manifest.splits if ids else {}
        if ids and "train" in is_trained:
            is_trained["train"][: splits["train"].documents] = True
        if not ids or len(stage.store_ids) > 1:
            known = {split: min(count, splits[split].documents if ids else 0) for split, count in known.items()}

    marked = []
    for document in documents:
        is_seen = is_trained[document.split][document.index] or history.has_trained_on(document.answers["hash"]).any()
        is_known = is_seen or document.index < known[document.split]
        marked.append(replace(document, trained_on=bool(is_seen) if is_known else None))
    return marked


@dataclass(frozen=True)
class VerifyingPass:
    """One step of speculative decoding: a pass of the target that verifies a draft."""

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
    lm_head: LMHead,
    budgets: Sequence[int] = (),
    advance: Callable[[int], None] = lambda _: None,
    speculative_tokens: int | None = None,
    shorter_drafts: Sequence[int] = (),
) -> list[DocumentScore]:
    """Score the drafter on each document, with a chain of drafted tokens and with a tree of each of the budgets.

    Each of `shorter_drafts` is another number of speculative tokens, for which only the steps are counted.
    `lm_head` is the target's. Raises `NotFinite` if the drafter's outputs are not finite.
    """
    layers = drafter.config.layers
    decoder = StateDecoder(store, layers, lm_head.weight.device, control=drafter.config.control)
    lm_head = drafter.own_lm_head(lm_head)

    def score(replayed: Replayed) -> DocumentScore:  # a function, so that a document's states are freed before the next
        split, index = replayed.split, replayed.index
        document = store.read(split, index, layers)
        mask = lookup.mask_of(replayed.answers, len(document.tokens))
        document = replace(document, loss_mask=mask)
        states = decoder.clean(document)
        if not is_finite(states):  # or the drafter would get the blame
            raise DFlashError(f"{split} document {index} of {store.path} has states that are not finite; extract anew")

        match = partial(match_document, drafter, document, states, embedding, lm_head)
        matches = match(budgets, speculative_tokens)
        shorter_steps = {n: len(walk(mask, match(speculative_tokens=n).chain)) for n in shorter_drafts}
        advance(1)
        return DocumentScore(
            source=store.manifest.sources[store.index(split)["source"][index]].file,
            source_name=document.source,
            conversation=replayed.conversation,
            trained_on=replayed.trained_on,
            loss=matches.loss,
            tree_steps={budget: len(walk(mask, matches.trees[budget])) for budget in budgets},
            shorter_steps=shorter_steps,
            **counts(walk(mask, matches.chain), matches.label_ranks),
        )

    return [score(document) for document in documents]


def walk(loss_mask: Tensor, matched: list[int]) -> list[VerifyingPass]:
    """Return a decoder's steps through each answer. An answer's first token comes with prefill."""
    steps = []
    for anchor, stop in answer_spans(loss_mask):
        while anchor < stop - 1:
            steps.append(VerifyingPass(anchor, matched[anchor], left=stop - 1 - anchor))
            anchor += steps[-1].produced
    return steps


def counts(steps: list[VerifyingPass], label_ranks: np.ndarray) -> dict[str, Any]:
    """Return the fields of `DocumentScore` that count these steps and the ranks of `Matches`."""
    by_context: dict[int, tuple[int, int]] = {}
    for step in steps:  # a step's context is the tokens before its anchor
        up_to = max(_SHORTEST_CONTEXT_GROUP, 2 ** (step.anchor - 1).bit_length())
        tokens, passes = by_context.get(up_to, (0, 0))
        by_context[up_to] = (tokens + step.produced, passes + 1)

    slots = range(1, label_ranks.shape[1] + 1)
    has_label = label_ranks >= 0
    return {
        "tokens": sum(step.produced for step in steps),
        "steps": len(steps),
        "reached": [sum(step.left >= slot for step in steps) for slot in slots],
        "accepted": [sum(step.matched >= slot for step in steps) for slot in slots],
        "sampled": has_label.sum(0).tolist(),
        "within_top": {k: (has_label & (label_ranks < k)).sum(0).tolist() for k in TOP_K},
        "by_context": by_context,
    }
