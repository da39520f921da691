"""`dflash-train eval`: a drafter replayed on a store's documents."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_shared.target_head import Head
from dflash_shared.terminal import note, progress
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.evaluation.replay import replay, replayable
from dflash_train.evaluation.scores import DocumentScore, summarise
from dflash_train.formats.fit import adapted_to_store, is_same_target
from dflash_train.formats.loading import load_drafter
from dflash_train.runtime.precision import compute_dtype
from dflash_train.settings import EvalSettings, ReplaySettings

_BARRED = -100.0


def evaluate(path: str, settings: EvalSettings) -> dict[str, Any]:
    documents, facts = score_drafter(path, settings)
    result = summarise(documents) | facts
    for each in (result, *result["trees"]):
        cost = None if settings.draft_cost is None else settings.draft_cost + settings.verify_cost
        each["speed_up"] = cost and each["acceptance_length"] / cost
    return result


def score_drafter(path: str, settings: EvalSettings, store_id: str = "") -> tuple[list[DocumentScore], dict[str, Any]]:
    """The scores, and the facts that say what they mean. store_id: leaves out what was appended since."""
    store = open_store(settings.store).as_of(store_id)
    members, device = judged_members(store, settings), pick_device(settings.device)
    saved = load_drafter(path, settings.checkpoint)
    drafter, same_target = adapted_to_store(saved, store, path), is_same_target(saved, store)
    require_trees(drafter.config.drafter, settings)
    if same_target is False:
        note(f"warning: {path} was trained for other weights than those of the store's target")
    with enough_memory("choose another --device"), progress("eval", len(members), "documents") as advance:
        embedding, head = store.embedding_and_head(device, compute_dtype(device, settings.precision))
        head = head if saved.vocabulary is None else _only(saved.vocabulary.to(device), head)
        documents = replay(drafter.to(device), store, members, embedding, head, settings.budgets, advance)
    barred = {} if saved.vocabulary is None else {"loss": None}  # infinite, at a label that it cannot draft
    return documents, barred | {
        "split": settings.split,
        "answers": _answers(store, members),
        "same_target": same_target,
        "control": saved.drafter.config.control,
    }


def require_trees(kind: str, settings: ReplaySettings) -> None:
    if settings.budgets and DRAFTERS[kind].rank_key:
        raise DFlashError(f"DDTree needs independent slots, which {kind} does not have; leave out --tree-budget")


def _only(tokens: Tensor, head: Head) -> Head:
    """For a drafter with a reduced vocabulary, which never drafts the other tokens."""
    barred = torch.full_like(head.weight[:, 0], _BARRED).index_fill(0, tokens, 0)
    return replace(head, bias=barred if head.bias is None else head.bias + barred)


def judged_members(store: Store, settings: ReplaySettings) -> list[tuple[str, int]]:
    members = replayable(store, settings.split, settings.limit)
    if not members:
        cure = "extract longer answers" if store.document_ids(settings.split) else "choose another --split"
        raise DFlashError(f"the store {store.path} has no answer to replay in --split {settings.split}; {cure}")
    return members


def _answers(store: Store, members: Sequence[tuple[str, int]]) -> str:
    """Whose answers these are, which decides what replay means."""
    manifest = store.manifest
    sources = {int(store.index(split)["source"][index]) for split, index in members}
    samplings = [manifest.sources[source].sampling or {} for source in sources]
    if any(each.get("weights") != manifest.target.fingerprint for each in samplings):
        return "unknown"
    return "greedy" if all(each.get("temperature") == 0 for each in samplings) else "sampled"
