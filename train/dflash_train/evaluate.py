"""`dflash-train eval`: a drafter replayed on a store's documents."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.store.head import Embedding, Head
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note, progress
from dflash_train.fit import fitted, is_same_target
from dflash_train.loading import load_drafter
from dflash_train.model import Drafter
from dflash_train.precision import compute_dtype
from dflash_train.replay import Step, match_lengths, sampled_slots, tree_match_lengths, walk
from dflash_train.scores import TOP_K, DocumentScore, summarise
from dflash_train.settings import EvalSettings, ReplaySettings
from dflash_train.states import StateDecoder

_BARRED = -100.0


def evaluate(path: str, settings: EvalSettings) -> dict[str, Any]:
    documents, facts = judge(path, settings)
    result = summarise(documents) | facts
    for each in (result, *result["trees"]):
        cost = None if settings.draft_cost is None else settings.draft_cost + settings.verify_cost
        each["speed_up"] = cost and each["acceptance_length"] / cost
    return result


def judge(path: str, settings: EvalSettings) -> tuple[list[DocumentScore], dict[str, Any]]:
    """The scores, and the facts that say what they mean."""
    store = open_store(settings.store)
    members, device = judged_members(store, settings), pick_device(settings.device)
    saved = load_drafter(path, settings.checkpoint)
    drafter, same_target = fitted(saved, store, path), is_same_target(saved, store)
    require_trees(drafter.config.drafter, settings)
    if same_target is False:
        note(f"warning: {path} was trained for other weights than those of the store's target")
    with enough_memory("choose another --device"), progress("eval", len(members), "documents") as advance:
        embedding, head = store.ends(device, compute_dtype(device, settings.precision))
        head = head if saved.vocabulary is None else _only(saved.vocabulary.to(device), head)
        documents = replay(drafter.to(device), store, members, embedding, head, settings.budgets, advance)
    return documents, {
        "split": settings.split,
        "answers": _answers(store, members),
        "same_target": same_target,
        "control": saved.drafter.config.control,
    }


def require_trees(kind: str, settings: ReplaySettings) -> None:
    if settings.budgets and kind != "dflash":
        raise DFlashError(f"DDTree needs independent slots, which {kind} does not have; leave out --tree-budget")


def _only(tokens: Tensor, head: Head) -> Head:
    """For a drafter with a reduced vocabulary, which never drafts the other tokens."""
    barred = torch.full_like(head.weight[:, 0], _BARRED).index_fill(0, tokens, 0)
    return replace(head, bias=barred if head.bias is None else head.bias + barred)


def judged_members(store: Store, settings: ReplaySettings) -> list[tuple[str, int]]:
    members = replayable(store, settings.split, settings.limit)
    if not members:
        cure = "extract longer answers" if store.members(settings.split) else "choose another --split"
        raise DFlashError(f"the store {store.path} has no answer to replay in --split {settings.split}; {cure}")
    return members


def replayable(store: Store, split: str, limit: int | None) -> list[tuple[str, int]]:
    """The split's documents that have an anchor, or `limit` of them spread evenly."""
    members = [(name, index) for name, index in store.members(split) if store.index(name)["anchors"][index]]
    count = min(limit or len(members), len(members))
    return [members[n * len(members) // count] for n in range(count)]


def replay(
    drafter: Drafter,
    store: Store,
    members: Sequence[tuple[str, int]],
    embedding: Embedding,
    head: Head,
    budgets: Sequence[int] = (),
    advance: Callable[[int], None] = lambda _: None,
) -> list[DocumentScore]:
    decoder = StateDecoder(store, drafter.config, head.weight.device)
    head, documents = drafter.own_head(head), []
    for split, index in members:
        document = store.read(split, index, drafter.config.layers)
        inputs, mask = (drafter, document, decoder.clean(document), embedding, head), document.loss_mask
        trees = {size: len(list(walk(mask, own))) for size, own in tree_match_lengths(*inputs, budgets).items()}
        source = store.manifest.sources[store.index(split)["source"][index]].file
        documents.append(score(source, list(walk(mask, match_lengths(*inputs))), trees, *sampled_slots(*inputs)))
        advance(1)
    return documents


def score(source: str, steps: list[Step], tree_steps: dict[int, int], loss: float, ranks: np.ndarray) -> DocumentScore:
    slots = range(1, ranks.shape[1] + 1)
    return DocumentScore(
        source=source,
        tokens=sum(step.produced for step in steps),
        steps=len(steps),
        tree_steps=tree_steps,
        reached=[sum(step.left >= slot for step in steps) for slot in slots],
        accepted=[sum(step.matched >= slot for step in steps) for slot in slots],
        loss=loss,
        sampled=(ranks >= 0).sum(0).tolist(),
        within_top={k: ((ranks >= 0) & (ranks < k)).sum(0).tolist() for k in TOP_K},
    )


def _answers(store: Store, members: Sequence[tuple[str, int]]) -> str:
    """Whose answers these are, which decides what replay means."""
    manifest = store.manifest
    sources = {int(store.index(split)["source"][index]) for split, index in members}
    samplings = [manifest.sources[source].sampling or {} for source in sources]
    if any(each.get("weights") != manifest.target.fingerprint for each in samplings):
        return "unknown"
    return "greedy" if all(each.get("temperature") == 0 for each in samplings) else "sampled"
