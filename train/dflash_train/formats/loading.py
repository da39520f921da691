"""Loading a trained drafter: a run's checkpoint, an export, or what another trainer saved."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from dflash_shared.drafter_files import RUN_FILE, TRANSFORMERS_TYPE, drafter_folder, published_keys
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.store.layout import TargetInfo
from dflash_shared.target_head import Embedding
from dflash_shared.terminal import note
from dflash_train.data.blocks import Blocks, DocumentExtent
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.finite import finite_output, naming_drafter, require_finite
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.formats import checkpoints, published, run_folder
from dflash_train.formats.choosing import chosen_step
from dflash_train.formats.costs import Shape
from dflash_train.formats.foreign import config_from, read_weights, require_known_architecture
from dflash_train.formats.history import History, Stage, read_history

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

    def shape(self, target: TargetInfo) -> Shape:
        return Shape.of(self.drafter.config, target.vocab_size if self.vocabulary is None else len(self.vocabulary))


def load_drafter(name: str | Path, checkpoint: str = "last") -> SavedDrafter:
    """Load a run or an export from a folder, an `s3://` address or the Hub."""
    with drafter_folder(name, checkpoints.is_not_optimizer) as folder:
        if (folder / RUN_FILE).is_file():
            info, drafter, step = load_run(folder, checkpoint)
            target = info.target
            history = read_history(folder, info.stages(step))
            saved = SavedDrafter(drafter, target.vocab_size, target.num_layers, target.fingerprint)
            return replace(saved, history=history, target_config_hash=target.config_hash)
        if checkpoint != "last":
            raise DFlashError(f"{name} is an export, which has no checkpoints to choose from; leave out --checkpoint")
        return _load_export(folder, name)


def load_run(run: Path, checkpoint: str) -> tuple[run_folder.RunInfo, Drafter, int]:
    """Return a run's description, its drafter at that checkpoint, and the checkpoint's step."""
    if not (run / RUN_FILE).is_file():
        raise DFlashError(f"there is no run at {run}; give the --out of `dflash-train run`")
    info = run_folder.read_run(run)
    step = chosen_step(run, checkpoint)
    if checkpoint == "last" and step != info.settings["steps"]:
        note(f"{run} is unfinished: using step {step} of {info.settings['steps']}")
    file = checkpoints.folder_of(run, step) / checkpoints.MODEL
    drafter = _build(info.drafter, checkpoints.read_tensors(file), file)
    return info, drafter, step


def _load_export(folder: Path, name: str | Path) -> SavedDrafter:
    keys = published_keys(folder)
    version = keys.get(published.VERSION_KEY, published.EXPORT_VERSION)  # another trainer's export has none
    require_version(version, published.EXPORT_VERSION, name)
    require_known_architecture(keys, folder)
    weights = read_weights(folder)
    config = config_from(keys, weights, folder)

    tables = {table: weights.pop(table) for table in (EMBEDDING, LM_HEAD) if table in weights}
    require_finite(tables, folder / checkpoints.MODEL)
    vocabulary = None
    if "d2t" in weights:  # for each token of a reduced vocabulary, its id minus its place there
        offsets = weights.pop("d2t").flatten().long()
        vocabulary = offsets + torch.arange(len(offsets))
    for table, weight in tables.items():
        has_other_rows = table == LM_HEAD and vocabulary is not None and weight.shape[:1] != vocabulary.shape
        if weight.shape[1:] != (config.width,) or has_other_rows:
            raise DFlashError(f"{table} in {folder} does not fit the config beside it; restore the original files")
    weights["input_scale"] = torch.ones(len(config.layers), config.width)  # an export has any such scale within `fc`
    return SavedDrafter(
        drafter=_build(config, weights, folder / checkpoints.MODEL),
        vocab_size=config.vocab_size or None,
        num_target_layers=keys.get("num_target_layers"),
        target_fingerprint=keys.get(published.FINGERPRINT_KEY),
        embedding_scale=_expected_embedding_scale(keys),
        vocabulary=vocabulary,
        tables=tables,
        history=_history_of_export(keys, name),
        target_config_hash=keys.get(published.CONFIG_HASH_KEY, ""),
        foreign_keys={} if published.VERSION_KEY in keys else keys,
    )


def _history_of_export(keys: dict[str, Any], name: str | Path) -> History:
    try:
        return History.without_documents(TypeAdapter(list[Stage]).validate_python(keys.get(published.LINEAGE_KEY, [])))
    except ValidationError:
        raise DFlashError(f"the config of {name} has a damaged {published.LINEAGE_KEY}; restore or remove it") from None


def _expected_embedding_scale(keys: dict[str, Any]) -> float | None:
    if keys.get("model_type") == TRANSFORMERS_TYPE:  # transformers embeds with the target's own module
        return None
    return keys.get("input_embedding_scale") or 1.0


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
    mismatch = _first_mismatch(weights, expected)
    if mismatch:
        raise DFlashError(
            f"the weights in {file} do not fit the config beside them ({mismatch}); restore the original files"
        )
    drafter = drafter_class.from_weights(config, {name: weight.float() for name, weight in weights.items()})
    require_finite(drafter.state_dict(), file)
    with naming_drafter(file):
        finite_output(_trial_output(drafter))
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


def _first_mismatch(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name in sorted(expected):
        if name not in weights:
            return f"{name} is missing"
        if weights[name].shape != expected[name].shape:
            return f"{name} has another shape"
    return None
