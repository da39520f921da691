"""The files that an engine loads for `bench`: untrained drafters, which are written here, and llama.cpp's GGUF files.

A DFlash drafter with random weights costs an engine what a trained one would, so a shape can be timed before training.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from dflash_shared.drafter_files import CONFIG_FILE
from dflash_shared.errors import DFlashError
from dflash_shared.storage.sealed import to_json
from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import INITIAL_STD, Drafter
from dflash_train.export.card import public_name
from dflash_train.run.checkpoints import MODEL, write_tensors
from dflash_train.settings import BenchSettings
from dflash_train.weights.published import add_draft_vocab, to_published

# The other tensors have the names that they have in a Qwen3.
_GGUF_NAMES = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight", "d2t": "d2t"}


def write_untrained(config: DrafterConfig, target: TargetInfo, settings: BenchSettings, path: Path) -> None:
    """Write it as the engine loads it: a GGUF file for llama.cpp, and otherwise a folder."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return torch.empty(shape, dtype=torch.bfloat16).normal_(std=INITIAL_STD, generator=generator)

    with torch.device("meta"):
        drafter = Drafter(config)
    tensors = {name: drawn(*weight.shape) for name, weight in drafter.named_parameters()}
    keys = to_published(config, target)
    if size := settings.draft_vocab:
        add_draft_vocab(keys, tensors, drawn(size, config.width), torch.arange(size))

    if settings.engine == "llama.cpp":
        _write_gguf(config, tensors, str(settings.model), path)
        return
    path.mkdir()
    (path / CONFIG_FILE).write_text(to_json(keys), encoding="utf-8")
    write_tensors(path / MODEL, tensors, {"format": "pt"})


def require_gguf(file: str | None, flag: str, what: str) -> None:
    if file and Path(file).is_file():
        with open(file, "rb") as content:
            if content.read(4) == b"GGUF":
                return
    raise DFlashError(f"llama.cpp needs {what} as a GGUF file; make one with convert_hf_to_gguf.py, for {flag}")


def checked_dtype(file: str, weights: dict[str, Tensor], name: str) -> str:
    """Return the type of a converted drafter's matrices, such as Q8_0, or refuse it if `weights` are another's.

    Norms and the vocabulary are never quantised, so they can be compared exactly.
    """
    tensors = {tensor.name: tensor for tensor in _read(file).tensors}
    wanted = {"output_norm.weight": weights["norm.weight"].float().numpy(), "d2t": np.arange(0)}
    if "d2t" in weights:
        wanted["d2t"] = weights["d2t"].numpy() + np.arange(len(weights["d2t"]))
    is_same = all(np.array_equal(tensors[key].data if key in tensors else [], own) for key, own in wanted.items())
    if not is_same or "fc.weight" not in tensors:
        raise DFlashError(f"--engine-drafter {file} is not a conversion of {name}; convert that export again")
    return tensors["fc.weight"].tensor_type.name


def public_model_name(model: str, target: TargetInfo, engine: str) -> str:
    """Say what the engine loaded without naming a file or folder, and for llama.cpp how it is quantised."""
    if not os.path.exists(model) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        return model  # a Hub id
    if engine == "llama.cpp":
        with suppress(ValueError, LookupError):  # the file may not say it in a way that the package gguf knows
            file_type = gguf.LlamaFileType(gguf.GGUFReader(model).fields["general.file_type"].contents())
            return f"{public_name(target)} in {file_type.name.partition('_')[2]}"
    return public_name(target)


def _read(file: str) -> gguf.GGUFReader:
    try:
        return gguf.GGUFReader(file)
    except (ValueError, LookupError):
        raise DFlashError(f"{file} is damaged or too new; convert it again, or upgrade the package gguf") from None


def _write_gguf(config: DrafterConfig, tensors: dict[str, Tensor], target_file: str, file: Path) -> None:
    """llama.cpp's converter is in no package, and needs the target's tokenizer. Here that comes from its GGUF file."""
    target_fields = _read(target_file).fields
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
