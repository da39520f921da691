"""Loads a trained drafter from a run's checkpoint, an export or another trainer's files, and fits it to a store.

`load_drafter` checks the files against each other. `adapted_to_store` and the functions after it check them against a
store's target, since a drafter for another target or another embedding scale still scores, only lower.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from dflash_shared import drafter_files
from dflash_shared.drafter_files import RUN_FILE, TRANSFORMERS_TYPE, VLLM_CAUSAL_KEY, drafter_folder, published_keys
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import Store
from dflash_shared.target_head import Embedding
from dflash_shared.terminal import note
from dflash_train.data.blocks import Blocks, DocumentExtent
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.finite import require_finite
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.run.checkpoints import MODEL, chosen_step, folder_of, is_not_optimizer, read_tensors
from dflash_train.run.folder import History, RunInfo, Stage, read_history, run_at
from dflash_train.weights import published
from dflash_train.weights.published import EXPORT_VERSION, STAGES_KEY, VERSION_KEY, for_smaller_embedding

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class SavedDrafter:
    """A loaded drafter, with what its files say about its target. None stands for what they do not say."""

    drafter: Drafter
    vocab_size: int | None
    num_target_layers: int | None
    target_fingerprint: str | None
    embedding_scale: float | None = None  # the one that it expects; None is the target's own
    vocabulary: Tensor | None = None  # the tokens that it can draft; None is all
    tables: dict[str, Tensor] = field(default_factory=dict)  # its embedding and LM head, which may be the target's
    history: History = field(default_factory=History)
    target_config_hash: str = ""
    foreign_keys: dict[str, Any] = field(default_factory=dict)  # its `published_keys`, if another trainer wrote them

    def draft_vocab_size(self, target: TargetInfo) -> int:
        return target.vocab_size if self.vocabulary is None else len(self.vocabulary)


def load_drafter(name: str | Path, checkpoint: str = "last") -> SavedDrafter:
    """Load a run or an export from a folder, an `s3://` address or the Hub."""
    with drafter_folder(name, is_not_optimizer) as folder:
        if (folder / RUN_FILE).is_file():
            info, drafter, step = load_run(folder, checkpoint)
            target = info.target
            history = read_history(folder, info.stages(step))
            saved = SavedDrafter(drafter, target.vocab_size, target.num_layers, target.fingerprint)
            return replace(saved, history=history, target_config_hash=target.config_hash)
        if checkpoint != "last":
            raise DFlashError(f"{name} is an export, which has no checkpoints to choose from; leave out --checkpoint")
        return _load_export(folder, name)


def load_run(run: Path, checkpoint: str) -> tuple[RunInfo, Drafter, int]:
    """Return a run's description, its drafter at that checkpoint, and the checkpoint's step."""
    info = run_at(run)
    if info is None:
        raise DFlashError(f"there is no run at {run}; give the --out of `dflash-train run`")
    step = chosen_step(run, checkpoint)
    if checkpoint == "last" and step != info.settings["steps"]:
        note(f"{run} is unfinished: using step {step} of {info.settings['steps']}")
    file = folder_of(run, step) / MODEL
    return info, _build(info.drafter, read_tensors(file), file), step


def _load_export(folder: Path, name: str | Path) -> SavedDrafter:
    keys = published_keys(folder)
    require_version(keys.get(VERSION_KEY, EXPORT_VERSION), EXPORT_VERSION, name)  # another trainer's export has none
    config, weights = published.read_export(folder, keys)

    tables = {table: weights.pop(table) for table in (EMBEDDING, LM_HEAD) if table in weights}
    require_finite(tables, folder / MODEL)
    vocabulary = None
    if "d2t" in weights:  # for each token of a reduced vocabulary, its id minus its place there
        offsets = weights.pop("d2t").flatten().long()
        vocabulary = offsets + torch.arange(len(offsets))
    for table, weight in tables.items():
        has_other_rows = table == LM_HEAD and vocabulary is not None and weight.shape[:1] != vocabulary.shape
        if weight.shape[1:] != (config.width,) or has_other_rows:
            raise DFlashError(f"{table} in {folder} does not fit the config beside it; restore the original files")
    weights["input_scale"] = torch.ones(len(config.layers), config.width)  # an export has any such scale within `fc`

    try:
        stages = TypeAdapter(list[Stage]).validate_python(keys.get(STAGES_KEY, []))
    except ValidationError:
        raise DFlashError(f"the config of {name} has a damaged {STAGES_KEY}; restore or remove it") from None
    is_for_transformers = keys.get("model_type") == TRANSFORMERS_TYPE  # which embeds with the target's own module
    return SavedDrafter(
        drafter=_build(config, weights, folder / MODEL),
        vocab_size=config.vocab_size or None,
        num_target_layers=keys.get("num_target_layers"),
        target_fingerprint=keys.get(published.FINGERPRINT_KEY),
        embedding_scale=None if is_for_transformers else keys.get("input_embedding_scale") or 1.0,
        vocabulary=vocabulary,
        tables=tables,
        history=History(stages, unhashed_stages=len(stages)),
        target_config_hash=keys.get(published.CONFIG_HASH_KEY, ""),
        foreign_keys={} if VERSION_KEY in keys else keys,
    )


def _build(config: DrafterConfig, weights: dict[str, Tensor], file: Path) -> Drafter:
    """Build a float32 drafter from weights that must be exactly those that the config describes, and finite."""
    drafter_class = DRAFTERS[config.drafter]
    with torch.device("meta"):
        expected = drafter_class(config).state_dict()
    if unknown := min(weights.keys() - expected.keys(), default=None):
        raise DFlashError(
            f"{file} has the tensor {unknown:.80}, which is not supported in the {drafter_class.kind.title} that its "
            "config describes; choose another drafter"
        )
    for name in sorted(expected):
        if name not in weights or weights[name].shape != expected[name].shape:
            raise DFlashError(f"{file} has no {name} of the shape that its config gives; restore the original files")
    drafter = drafter_class.from_weights(config, {name: weight.float() for name, weight in weights.items()})
    require_finite(drafter.state_dict(), file)
    require_finite({"its outputs": _trial_output(drafter)}, file)
    return drafter


@torch.no_grad()
def _trial_output(drafter: Drafter) -> Tensor:
    """Draft one block from random inputs. That shows weights that overflow, even to `export`, which has no store."""
    config = drafter.config
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(2, len(config.layers), config.width, generator=generator)
    one_row = torch.randn(config.width, generator=generator)
    embedding = Embedding(one_row.expand(config.mask_token_id + 1, -1))
    tokens = torch.zeros(1, 1 + config.drafted, dtype=torch.long)
    blocks = Blocks(
        documents=(DocumentExtent(tokens=slice(0, 2), blocks=slice(0, 1)),),
        positions=torch.arange(2),
        anchors=torch.tensor([1]),
        tokens=tokens,
        labelled=tokens.bool(),
        size=config.block_size,
    )
    return drafter(states, blocks, embedding)


def adapted_to_store(saved: SavedDrafter, store: Store, name: str) -> Drafter:
    """Check that the drafter can read this store, and fit it to the target's padding and embedding scale."""
    drafter = saved.drafter
    config = drafter.config
    target = store.manifest.target
    require_target_shape(saved, store, name)
    drafter_files.require_storable_layers(name, config.layers, target.num_layers)
    store.require_layers(config.layers, name)
    if config.mask_token_id >= max(target.vocab_size, len(saved.tables.get(EMBEDDING, ()))):
        raise DFlashError(
            f"{name} has the mask token {config.mask_token_id}, and the store's embedding has only "
            f"{target.vocab_size} rows; check the target, or choose another drafter"
        )
    if saved.vocabulary is not None:
        if not ((saved.vocabulary >= 0) & (saved.vocabulary < target.vocab_size)).all():
            raise DFlashError(f"the d2t of {name} has tokens that the target lacks; use the drafter's own target")
        note(f"{name} drafts only {len(saved.vocabulary):,} tokens; eval keeps to those, and training uses all")

    if config.vocab_size != target.vocab_size:  # cut its token tables, or pad them with zeros
        config = config.model_copy(update={"vocab_size": target.vocab_size})
        with torch.device("meta"):
            expected = type(drafter)(config).state_dict()
        weights = drafter.state_dict()
        for key, weight in weights.items():
            if weight.shape != expected[key].shape:
                weights[key] = F.pad(weight, (0, 0, 0, target.vocab_size - len(weight)))
        drafter = drafter.from_weights(config, weights)
    if saved.embedding_scale is None or saved.embedding_scale == target.embedding_scale:
        return drafter
    return for_smaller_embedding(drafter, saved.embedding_scale / target.embedding_scale)


def require_target_shape(saved: SavedDrafter, store: Store, name: str) -> None:
    """Refuse a drafter for a target of another shape than the store's, padding of the vocabulary aside."""
    target = store.manifest.target
    vocab_size = drafter_files.unless_padded(saved.vocab_size, target.vocab_size, target.tokenizer_size)
    require_same_shape((saved.drafter.config.width, vocab_size, saved.num_target_layers), store, name)


def require_same_shape(shape: tuple[int, int | None, int | None], store: Store, name: str) -> None:
    """shape: the hidden size, vocabulary size and depth of the target that `name` drafts for, as far as known."""
    drafter_files.require_shape(name, shape, f"the store {store.path}", store.manifest.target.shape)


def own_tables(saved: SavedDrafter, store: Store) -> dict[str, Tensor]:
    """Return the drafter's embedding and LM head, if it has them and they are not just copies of the target's."""
    if not saved.tables or not store.manifest.target.fingerprint:
        return {}
    embedding, lm_head = store.embedding_and_lm_head(torch.device("cpu"), torch.bfloat16)
    if saved.vocabulary is not None:
        lm_head = lm_head.restricted_to(saved.vocabulary)
    stored = {EMBEDDING: embedding.weight, LM_HEAD: lm_head.weight}

    def is_copy(name: str) -> bool:  # but for rounding and padding
        own, targets = saved.tables[name], stored[name]
        if name == EMBEDDING and saved.drafter.config.mask_token_id in range(len(targets), len(own)):
            return False
        return torch.allclose(own[: len(targets)].bfloat16(), targets[: len(own)], rtol=0.02, atol=1e-4)

    return {name: table for name, table in saved.tables.items() if not is_copy(name)}


def is_same_target(saved: SavedDrafter, store: Store, own: dict[str, Tensor]) -> bool | None:
    """Say whether the drafter was trained for the weights of the store's target, or None if nothing tells.

    Our drafters record the target's fingerprint. Other trainers may save a copy of its embedding or its LM head. An
    LM head that differs proves nothing, since some train their own. `own` is from `own_tables`.
    """
    if saved.target_fingerprint:
        return store.manifest.target.has_weights(saved.target_fingerprint)
    if store.manifest.target.fingerprint and len(own) < len(saved.tables):
        return True
    return False if EMBEDDING in own else None


class Reading(NamedTuple):
    """Another way to interpret a drafter's files. Both descriptions end the sentence "The drafter is read ..."."""

    ours: str
    other: str
    drafter: Drafter  # under the other reading


def other_readings(saved: SavedDrafter, drafter: Drafter, target: TargetInfo) -> list[Reading]:
    """List where trainers and engines compute different things from the same files of another trainer's drafter.

    `eval` evaluates one reading, says which, and gives the acceptance length of each other one. Our own exports leave
    nothing open. `drafter` is from `adapted_to_store`, and so takes the embedding with the target's scale.
    """
    keys = saved.foreign_keys
    readings = []
    if VLLM_CAUSAL_KEY in keys:
        served = drafter.config.model_copy(update={"is_causal": keys[VLLM_CAUSAL_KEY]})
        changed = set(served.attention_patterns) - set(drafter.config.attention_patterns)
        if changed:
            pattern = min(changed, key=lambda each: each.window or 0)
            layers = "sliding" if pattern.window else "full-attention"
            trained, in_vllm = ("bidirectional", "causal") if pattern.causal else ("causal", "bidirectional")
            ours = f"with {trained} {layers} layers, as it was trained"
            other = f"with {in_vllm} ones, as vLLM 0.36 serves it"
            readings.append(Reading(ours, other, drafter.from_weights(served, drafter.state_dict())))

    scale = saved.embedding_scale or target.embedding_scale
    unscaled = "with an unscaled embedding, as vLLM 0.36 serves it"
    if keys and scale != 1 and drafter.config.drafter != "dflash2":  # for which vLLM reads `input_embedding_scale`
        ours = f"with the embedding scaled by {scale:.4g}, as its config says"
        readings.append(Reading(ours, unscaled, for_smaller_embedding(drafter, 1 / scale)))
    elif keys and scale != target.embedding_scale and "input_embedding_scale" not in keys:
        other = "with the target's scale, which llama.cpp applies for Gemma and z-lab's Gemma drafters expect"
        readings.append(Reading(unscaled, other, for_smaller_embedding(drafter, target.embedding_scale)))
    return readings
