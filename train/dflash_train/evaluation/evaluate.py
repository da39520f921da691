"""`dflash-train eval`: load a drafter, replay it on a store's documents, and sum up the scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_shared.target_head import Embedding, Head
from dflash_shared.terminal import note, progress
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.finite import naming_drafter
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.documents import Replayed, replayable, with_trained_on
from dflash_train.evaluation.replay import replay
from dflash_train.evaluation.scores import DocumentScore, count_trained_on, summarise
from dflash_train.evaluation.speed_up import assumptions, best_prediction, predictions
from dflash_train.formats.costs import Costs, Shape, read_costs
from dflash_train.formats.fit import adapted_to_store, is_same_target, own_tables
from dflash_train.formats.loading import EMBEDDING, LM_HEAD, SavedDrafter, load_drafter
from dflash_train.formats.readings import Reading, other_readings
from dflash_train.runtime.precision import compute_dtype
from dflash_train.settings import EvalSettings, ReplaySettings

_BARRED = -100.0  # added to the logit of a token that must never be drafted


def evaluate(path: str, settings: EvalSettings) -> dict[str, Any]:
    """Return the object that `eval --json` prints."""
    costs = read_costs(settings.costs) if settings.costs else None
    scores, facts = score_drafter(path, settings, costs=costs)
    result = summarise(scores) | facts
    result["speed_up"] = _speed_up(result["acceptance_length"], settings)
    for tree in result["trees"]:
        tree["speed_up"] = _speed_up(tree["acceptance_length"], settings)
    if costs:
        shape = Shape(**facts["shape"])
        rows = predictions(scores, costs, shape)
        result["predicted"] = rows
        result["best"] = [best_prediction(rows, concurrency) for concurrency in sorted(costs.prefill_share)]
        result["assumptions"] = assumptions(costs, [shape], facts["speculative_tokens"])
    return result


def _speed_up(acceptance_length: float, settings: EvalSettings) -> float | None:
    if settings.draft_cost is None:
        return None
    return acceptance_length / (settings.draft_cost + settings.verify_cost)


def score_drafter(
    path: str, settings: EvalSettings, store_id: str = "", costs: Costs | None = None
) -> tuple[list[DocumentScore], dict[str, Any]]:
    """Return each document's scores, and the facts that say what they mean.

    With a `store_id`, the documents that were appended to the store after it had that id are left out.
    """
    store = open_store(settings.store).as_of(store_id)
    if costs:
        costs.require_target(store.manifest.target)
    documents = replayed_documents(store, settings)
    device = pick_device(settings.device)
    saved = load_drafter(path, settings.checkpoint)
    drafter = adapted_to_store(saved, store, path)
    require_tree_support(drafter.config.drafter, settings)
    drafted = settings.speculative_tokens or drafter.config.drafted
    require_draft_length(drafted, drafter.config, path)
    tables = own_tables(saved, store)
    same_target = warn_if_other_target(path, saved, store, tables)
    documents = with_trained_on(documents, store, saved.history)
    trained_on = warn_if_trained_on(path, documents)

    def replayed(drafter: Drafter, tables: dict[str, Tensor], *, is_main: bool = False) -> list[DocumentScore]:
        budgets = settings.budgets if is_main else ()
        shorter = range(1, drafted) if is_main and settings.costs else ()
        with enough_memory("choose another --device"), progress("eval", len(documents), "documents") as advance:
            embedding, head = store.embedding_and_head(device, compute_dtype(device, settings.precision))
            embedding, head = _as_served(embedding, head, saved, tables)
            with naming_drafter(path):
                return replay(drafter.to(device), store, documents, embedding, head, budgets, advance, drafted, shorter)

    others = [(reading, tables) for reading in other_readings(saved, drafter, store.manifest.target)]
    if tables and drafter.config.mask_token_id < store.manifest.target.vocab_size:
        ours = f"with its own {' and '.join(tables)}, as vLLM serves it"
        others.append((Reading(ours, "with the target's, which it does not equal", drafter), {}))
    scores = replayed(drafter, tables, is_main=True)
    readings = []
    for reading, its_tables in others:
        length = summarise(replayed(reading.drafter, its_tables))["acceptance_length"]
        readings.append({"scored": reading.ours, "other": reading.other, "acceptance_length": length})
        note(f"warning: {path} is scored {reading.ours}; its acceptance length is {length:.3f} {reading.other}")

    facts: dict[str, Any] = {
        "split": settings.split,
        "answers": _origin_of_answers(store, documents),
        "temperature": _temperature(store, documents),
        "trained_on": trained_on,
        "same_target": same_target,
        "readings": readings,
        "drafter": drafter.config.drafter,
        "control": saved.drafter.config.control,
        "speculative_tokens": drafted,
        "shape": saved.shape(store.manifest.target).model_dump(),
    }
    if saved.vocabulary is not None:
        facts["loss"] = None  # the true loss is infinite at a label that the drafter cannot draft
    return scores, facts


def replayed_documents(store: Store, settings: ReplaySettings) -> list[Replayed]:
    """Return the documents to replay, of which there must be some."""
    documents = replayable(store, settings.split, settings.limit)
    if not documents:
        cure = "extract longer answers" if store.document_ids(settings.split) else "choose another --split"
        raise DFlashError(f"the store {store.path} has no answer to replay in --split {settings.split}; {cure}")
    return documents


def require_tree_support(kind: str, settings: ReplaySettings) -> None:
    """Refuse `--tree-budget` for a kind of drafter that cannot draft trees."""
    if settings.budgets and not DRAFTERS[kind].kind.drafts_trees:
        raise DFlashError(f"DDTree needs independent slots, which {kind} does not have; leave out --tree-budget")


def require_draft_length(speculative_tokens: int, drafter: DrafterConfig, name: str) -> None:
    if speculative_tokens > drafter.drafted:
        raise DFlashError(
            f"--speculative-tokens {speculative_tokens} is more than the {drafter.drafted} that {name} drafts; lower it"
        )


def _as_served(
    embedding: Embedding, head: Head, saved: SavedDrafter, tables: dict[str, Tensor]
) -> tuple[Embedding, Head]:
    """Give the target's embedding and head the rows of these tables, and the drafter's vocabulary and logit scale."""
    vocabulary = saved.vocabulary
    if EMBEDDING in tables:
        own = tables[EMBEDDING].to(embedding.weight)
        embedding = replace(embedding, weight=torch.cat([own, embedding.weight[len(own) :]]))
    if LM_HEAD in tables:
        own = tables[LM_HEAD][: len(head.weight)].to(head.weight)
        rows = torch.arange(len(own)) if vocabulary is None else vocabulary
        head = replace(head, weight=head.weight.index_copy(0, rows.to(own.device), own))
    if vocabulary is not None:
        bias = torch.full_like(head.weight[:, 0], _BARRED).index_fill(0, vocabulary.to(head.weight.device), 0)
        head = replace(head, bias=bias if head.bias is None else head.bias + bias)
    # Engines take these from the drafter's config. They matter only where a selector's scores are added to the logits.
    keys = saved.foreign_keys
    if keys and saved.drafter.config.drafter == "dflash2":
        head = replace(head, scale=keys.get("output_multiplier", 1), cap=keys.get("final_logit_softcapping"))
    return embedding, head


def warn_if_other_target(name: str, saved: SavedDrafter, store: Store, tables: dict[str, Tensor]) -> bool | None:
    """Say whether the drafter was trained for the store's target, weights and config, or None if nothing tells."""
    same_target = is_same_target(saved, store, tables)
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


def _samplings(store: Store, documents: Sequence[Replayed]) -> list[dict[str, Any]]:
    sources = {int(store.index(each.split)["source"][each.index]) for each in documents}
    return [store.manifest.sources[source].sampling or {} for source in sources]


def _temperature(store: Store, documents: Sequence[Replayed]) -> float | None:
    """Return the one at which `generate` made these answers, or None if it did not make all of them at one."""
    first, *others = [sampling.get("temperature") for sampling in _samplings(store, documents)]
    if isinstance(first, int | float) and all(other == first for other in others):
        return first
    return None


def _origin_of_answers(store: Store, documents: Sequence[Replayed]) -> str:
    """Say whether the target itself wrote these answers, and how. That decides what their replay means."""
    manifest = store.manifest
    samplings = _samplings(store, documents)
    if any(sampling.get("weights") != manifest.target.fingerprint for sampling in samplings):
        return "unknown"
    if all(sampling.get("temperature") == 0 for sampling in samplings):
        return "greedy"
    return "sampled"
