"""`dflash-train eval`: loads a drafter, replays it on a store's documents, and summarises the scores."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_shared.target_head import Embedding, LMHead
from dflash_shared.terminal import note, progress
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.replay import Replayed, replay, replayable, with_trained_on
from dflash_train.evaluation.scores import DocumentScore, count_trained_on, summarise
from dflash_train.evaluation.speed_up import Costs, Shape, assumptions, predictions, read_costs
from dflash_train.runtime.devices import compute_dtype
from dflash_train.settings import EvalSettings, ReplaySettings
from dflash_train.weights import loading
from dflash_train.weights.loading import EMBEDDING, LM_HEAD, Reading, SavedDrafter

_BARRED = -100.0  # added to the logit of a token that must never be drafted


def evaluate(path: str, settings: EvalSettings) -> dict[str, Any]:
    """Return the object that `eval --json` prints."""
    costs = read_costs(settings.costs) if settings.costs else None
    scores, facts = score_drafter(path, settings, costs=costs)
    result = summarise(scores) | facts
    step_cost = None if settings.draft_cost is None else settings.draft_cost + settings.verify_cost
    for each in (result, *result["trees"]):
        each["speed_up"] = each["acceptance_length"] / step_cost if step_cost else None
    if costs:
        shape = Shape(**facts["shape"])
        predicted = [predictions(scores, costs, shape, concurrency) for concurrency in sorted(costs.prefill_share)]
        result["predicted"] = list(chain(*predicted))
        result["best"] = [max(own, key=lambda each: each["speed_up"]) for own in predicted]
        result["assumptions"] = assumptions(costs)
    return result


def score_drafter(
    path: str, settings: EvalSettings, store_id: str = "", costs: Costs | None = None
) -> tuple[list[DocumentScore], dict[str, Any]]:
    """Return each document's scores, and the facts that say what they mean.

    With a `store_id`, the documents that were appended to the store after it had that id are left out.
    """
    store = open_store(settings.store).as_of(store_id)
    target = store.manifest.target
    if costs:
        costs.require_target(target)
    documents = replayed_documents(store, settings)
    device = pick_device(settings.device)
    saved = loading.load_drafter(path, settings.checkpoint)
    drafter = loading.adapted_to_store(saved, store, path)
    drafted = settings.speculative_tokens or drafter.config.drafted
    require_can_draft(path, drafter.config, drafted, settings.budgets)
    tables = loading.own_tables(saved, store)
    same_target = warn_if_other_target(path, saved, store, tables)
    documents = with_trained_on(documents, store, saved.history)
    trained_on = warn_if_trained_on(path, documents)

    def replayed(drafter: Drafter, tables: dict[str, Tensor], *, is_main: bool = False) -> list[DocumentScore]:
        budgets = settings.budgets if is_main else ()
        shorter = range(1, drafted) if is_main and settings.costs else ()
        with enough_memory("choose another --device"), progress("eval", len(documents), "documents") as advance:
            embedding, lm_head = store.embedding_and_lm_head(device, compute_dtype(device, settings.precision))
            embedding, lm_head = _as_served(embedding, lm_head, saved, tables)
            drafter.to(device)
            return replay(drafter, store, documents, embedding, lm_head, budgets, advance, drafted, shorter)

    # Another trainer's files may be open to several readings. The others are replayed too, for comparison.
    others = [(reading, tables) for reading in loading.other_readings(saved, drafter, target)]
    if tables and drafter.config.mask_token_id < target.vocab_size:
        ours = f"with its own {' and '.join(tables)}, as vLLM serves it"
        others.append((Reading(ours, "with the target's, which it does not equal", drafter), {}))
    scores = replayed(drafter, tables, is_main=True)
    readings = []
    for reading, its_tables in others:
        length = summarise(replayed(reading.drafter, its_tables))["acceptance_length"]
        readings.append({"scored": reading.ours, "other": reading.other, "acceptance_length": length})
        note(f"warning: {path} is scored {reading.ours}; its acceptance length is {length:.3f} {reading.other}")

    # Whether the target itself generated these answers, and how, decides what their replay means.
    sources = {int(store.index(each.split)["source"][each.index]) for each in documents}
    samplings = [store.manifest.sources[source].sampling or {} for source in sources]
    first, *rest = [sampling.get("temperature") for sampling in samplings]
    temperature = first if isinstance(first, int | float) and all(other == first for other in rest) else None
    are_own = all(sampling.get("weights") == target.fingerprint for sampling in samplings)
    facts: dict[str, Any] = {
        "split": settings.split,
        "answers": ("greedy" if temperature == 0 else "sampled") if are_own else "unknown",
        "temperature": temperature,
        "trained_on": trained_on,
        "same_target": same_target,
        "readings": readings,
        "drafter": drafter.config.drafter,
        "control": saved.drafter.config.control,
        "speculative_tokens": drafted,
        "shape": Shape.of(saved.drafter.config, saved.draft_vocab_size(target)).model_dump(),
    }
    if saved.vocabulary is not None:
        facts["loss"] = None  # the true loss is infinite at a label that the drafter cannot draft
    return scores, facts


def replayed_documents(store: Store, settings: ReplaySettings) -> list[Replayed]:
    """Return the documents to replay, of which there must be some."""
    documents = replayable(store, settings.split, settings.limit)
    if not documents:
        fix = "extract longer answers" if store.document_ids(settings.split) else "choose another --split"
        raise DFlashError(f"the store {store.path} has no answer to replay in --split {settings.split}; {fix}")
    return documents


def require_can_draft(name: str, drafter: DrafterConfig, tokens: int | None, budgets: Sequence[int] = ()) -> None:
    """Refuse `--tree-budget` or `--speculative-tokens` if the drafter cannot draft that way."""
    kind, most = drafter.drafter, drafter.drafted
    if budgets and not DRAFTERS[kind].kind.drafts_trees:
        raise DFlashError(f"DDTree needs independent slots, which {kind} does not have; leave out --tree-budget")
    if tokens and tokens > most:
        raise DFlashError(f"--speculative-tokens {tokens} is more than the {most} that {name} drafts; lower it")


def _as_served(
    embedding: Embedding, lm_head: LMHead, saved: SavedDrafter, tables: dict[str, Tensor]
) -> tuple[Embedding, LMHead]:
    """Give the target's embedding and LM head the drafter's own tables, vocabulary and logit scale."""
    vocabulary = saved.vocabulary
    if EMBEDDING in tables:
        own = tables[EMBEDDING].to(embedding.weight)
        embedding = replace(embedding, weight=torch.cat([own, embedding.weight[len(own) :]]))
    if LM_HEAD in tables:
        own = tables[LM_HEAD][: len(lm_head.weight)].to(lm_head.weight)
        rows = torch.arange(len(own)) if vocabulary is None else vocabulary
        lm_head = replace(lm_head, weight=lm_head.weight.index_copy(0, rows.to(own.device), own))
    if vocabulary is not None:
        bias = torch.full_like(lm_head.weight[:, 0], _BARRED).index_fill(0, vocabulary.to(lm_head.weight.device), 0)
        lm_head = replace(lm_head, bias=bias if lm_head.bias is None else lm_head.bias + bias)
    # Engines take these from the drafter's config. They matter only where a selector's scores are added to the logits.
    keys = saved.foreign_keys
    if keys and saved.drafter.config.drafter == "dflash2":
        lm_head = replace(lm_head, scale=keys.get("output_multiplier", 1), cap=keys.get("final_logit_softcapping"))
    return embedding, lm_head


def warn_if_other_target(name: str, saved: SavedDrafter, store: Store, tables: dict[str, Tensor]) -> bool | None:
    """Say whether the drafter was trained for the store's target, weights and config, or None if nothing tells."""
    same_target = loading.is_same_target(saved, store, tables)
    if same_target is False:
        unless = "" if saved.target_fingerprint else ", unless it learned an embedding of its own"
        note(f"warning: {name} was trained for other weights than those of the store's target{unless}")
    elif saved.target_config_hash and saved.target_config_hash != store.manifest.target.config_hash:
        note(f"warning: {name} was trained for a target with another config.json than the store's")
        return False
    return same_target


def warn_if_trained_on(name: str, documents: Sequence[Replayed]) -> int | None:
    """Return how many of the documents the drafter was trained on, or None if its files do not tell."""
    trained_on = count_trained_on([document.trained_on for document in documents])
    if trained_on:
        note(
            f"warning: {trained_on:,} of these {len(documents):,} documents are among those that {name} was "
            "trained on, so its figures are too high for new text"
        )
    return trained_on
