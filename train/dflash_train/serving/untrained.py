"""DFlash drafters with random weights. They cost an engine what trained ones would, so they can be timed first."""

from pathlib import Path

import torch
from torch import Tensor

from dflash_shared.drafter_files import CONFIG_FILE
from dflash_shared.storage.json_text import to_json
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import Store
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import INITIAL_STD, Drafter
from dflash_train.formats.checkpoints import MODEL, write_tensors
from dflash_train.formats.published import to_published, with_draft_vocab
from dflash_train.serving.gguf_files import write_gguf
from dflash_train.settings import BenchSettings, TrainSettings
from dflash_train.training.resolve import layer_sizes


def default_config(store: Store, block_size: int, depth: int) -> DrafterConfig:
    """Return the shape that `dflash-train run` gives a drafter of that block size and depth."""
    target = store.manifest.target
    return DrafterConfig(
        width=target.width,
        vocab_size=target.vocab_size,
        layers=store.layers,
        block_size=block_size,
        windows=[None] * depth,
        mask_token_id=next(iter(target.spare_token_ids), target.vocab_size - 1),
        **layer_sizes(TrainSettings(store=store.path, out=""), target),
    )


def write_untrained(config: DrafterConfig, target: TargetInfo, settings: BenchSettings, path: Path) -> None:
    """Write it as the engine loads it: a GGUF file for llama.cpp, and otherwise a folder."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return torch.empty(shape, dtype=torch.bfloat16).normal_(std=INITIAL_STD, generator=generator)

    with torch.device("meta"):
        shapes = {name: each.shape for name, each in Drafter(config).named_parameters()}
    tensors = {name: drawn(*shape) for name, shape in shapes.items()}
    keys = to_published(config, target)
    if size := settings.draft_vocab:
        tensors = with_draft_vocab(tensors, drawn(size, config.width), torch.arange(size))
        keys["draft_vocab_size"] = size

    if settings.engine == "llama.cpp":
        write_gguf(config, tensors, str(settings.model), path)
        return
    path.mkdir()
    (path / CONFIG_FILE).write_text(to_json(keys), encoding="utf-8")
    write_tensors(path / MODEL, tensors, {"format": "pt"})
