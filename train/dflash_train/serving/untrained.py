"""DFlash drafters with random weights. They cost an engine what trained ones would, so they can be timed first."""

from pathlib import Path

import torch
from torch import Tensor

from dflash_shared.drafter_files import CONFIG_FILE
from dflash_shared.errors import DFlashError
from dflash_shared.storage.json_text import to_json
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import Store
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import INITIAL_STD, Drafter
from dflash_train.formats.checkpoints import MODEL, write_tensors
from dflash_train.formats.published import to_published, with_draft_vocab
from dflash_train.settings import BenchSettings, TrainSettings
from dflash_train.training.resolve import layer_sizes

# The other tensors have the names that they have in a Qwen3.
_GGUF_NAMES = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight", "d2t": "d2t"}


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
        _write_gguf(config, tensors, str(settings.model), path)
        return
    path.mkdir()
    (path / CONFIG_FILE).write_text(to_json(keys), encoding="utf-8")
    write_tensors(path / MODEL, tensors, {"format": "pt"})


def _write_gguf(config: DrafterConfig, tensors: dict[str, Tensor], target_file: str, file: Path) -> None:
    """llama.cpp's converter is in no package, and needs the target's tokenizer. Here that comes from its GGUF file."""
    import gguf

    try:
        target_fields = gguf.GGUFReader(target_file).fields
    except (ValueError, LookupError):
        raise DFlashError(f"--model {target_file} is damaged or too new; convert it again, or upgrade gguf") from None
    writer = gguf.GGUFWriter(file, "dflash")
    for name, field in target_fields.items():
        if name.startswith("tokenizer.ggml.") and name != gguf.Keys.Tokenizer.MASK_ID:
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=field.types[-1])
        elif name.endswith(".context_length"):
            writer.add_context_length(field.contents())
        elif name.endswith(".rope.dimension_sections"):  # with M-RoPE, the drafter rotates by time alone
            writer.add_rope_dimension_sections([config.head_dim // 2, 0, 0, 0])
    writer.add_mask_token_id(config.mask_token_id)
    writer.add_uint32("dflash.block_size", config.block_size)
    writer.add_array("dflash.target_layers", [layer + 1 for layer in config.layers])
    writer.add_block_count(len(config.windows))
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, len(config.windows))
    for name, tensor in tensors.items():
        in_qwen3 = name if name.startswith("lm_head") else f"model.{name}"
        if tensor.is_floating_point():
            tensor = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(_GGUF_NAMES.get(name) or names.get_name(in_qwen3, [".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
