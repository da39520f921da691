"""`dflash-extract run --dry-run`: tokenise the data, and estimate the store's size and cost. No weights are loaded."""

from typing import Any

import numpy as np
import torch

from dflash_extract.calibrate.coding import NEW_CODECS, Coding
from dflash_extract.commands.info import total_counts
from dflash_extract.engines.runner import default_batch_tokens
from dflash_extract.engines.transformers.packing import PACKED_FAMILIES
from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.plan import make_plan
from dflash_extract.plan.request import Destination, Request
from dflash_extract.settings import ExtractSettings
from dflash_extract.write.arrays import data_bytes, fixed_bytes
from dflash_extract.write.placement import shard_file_count
from dflash_extract.write.writer import free_bytes, readable
from dflash_shared.store import codecs, principal
from dflash_shared.store.lookup import own_lengths, teacher_tokens

_ASSUMED_TFLOPS = 500  # assumed, not measured; a trace of the 27B recipe gives an H100 nearly 600 at best
_LOGIT_BYTES = 2 << 30  # a chunk of the teacher's logits, and their temporaries


def dry_run(settings: ExtractSettings) -> dict[str, Any]:
    """Return the facts that `--json` prints. The request is checked as for a real run, except for its GPUs."""
    if settings.device.partition(":")[0] in ("auto", "cuda"):  # this need not be the machine that has them
        settings = settings.model_copy(update={"device": "cpu", "gpus_per_worker": None})
    with data_files(settings) as files:
        request = Request(settings, files)
        destination = Destination(request)
        with make_plan(request, destination) as plan:
            manifest, documents = plan.manifest, plan.documents
    own = destination.coding
    counts = total_counts(manifest)

    others = []
    if not destination.earlier:  # an appended part has no choice
        shape = (len(request.layers), request.pretrained.text_config.hidden_size)
        others = [Coding.for_new_store(name, None, *shape) for name in NEW_CODECS]
        for bits in (1.5, 1.0, 0.6):
            if principal.token_bytes(bits, *shape) >= principal.MIN_TOKEN_BYTES:
                others.append(Coding.for_new_store(None, bits, *shape))
    sizes = {}
    for coding in (*others, own):
        coded = coding.applied_to(manifest)
        fixed, data = fixed_bytes(coded), data_bytes(coded, documents)
        sizes[coding] = {"bytes": fixed + data, "fixed_bytes": fixed, "bytes_per_token": data / counts["tokens"]}

    return {
        **manifest.rows,
        **counts,
        "sources": manifest.source_counts,
        "serving_engines": request.serving_engines,
        "layers": request.layers,
        "codec": own.name,
        "bits": request.settings.bits,
        "shards": len(manifest.shards()),
        "shard_files": shard_file_count(manifest),
        "bytes": sizes[own]["bytes"],
        "free_bytes": free_bytes(request.store),
        "codecs": {coding.name: size for coding, size in sizes.items() if not coding.bits or coding == own},
        "by_bits": {f"{coding.bits:g}": size for coding, size in sizes.items() if coding.bits},
        **_gpu_needs(request, np.concatenate(list(documents.values()))),
    }


def _gpu_needs(request: Request, index: np.ndarray) -> dict[str, Any]:
    """Estimate a GPU's work and memory from the config and the plan, on any machine. index: of `layout.DOCUMENT`."""
    settings, pretrained = request.settings, request.pretrained
    config = pretrained.text_config
    hidden_size = config.hidden_size
    has_prefix_cache = settings.engine == "transformers" and settings.pack and config.model_type in PACKED_FAMILIES

    # Count the decoder's weights that multiply one token. Only the experts that it is routed to do so.
    experts_per_token = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    weights = 0
    for name, weight in pretrained.meta_model.get_decoder().named_parameters():
        is_embedding = weight.shape[:1] == (config.vocab_size,)
        is_stack_of_experts = ".experts." in name and weight.ndim == 3
        if not is_embedding:
            weights += (weight[:experts_per_token] if experts_per_token and is_stack_of_experts else weight).numel()
    flops = 2 * weights * int((own_lengths(index) if has_prefix_cache else index["length"]).sum())
    if settings.top_k:  # the LM head runs only for the teacher, and so only on supervised tokens
        flops += 2 * pretrained.vocab_size * hidden_size * teacher_tokens(index)

    # A batch holds its states, plus the larger of what a layer and the codec need. These are bytes for one token.
    channels = len(request.layers) * hidden_size
    states = 2 * channels * pretrained.value_bytes  # once as they are captured, and once stacked
    in_a_layer = (3 * (pretrained.intermediate_size or 4 * hidden_size) + 8 * hidden_size) * pretrained.value_bytes
    in_the_codec = 3 * channels * torch.float32.itemsize
    batch_tokens = settings.batch_tokens or default_batch_tokens("cuda")
    largest_batch = batch_tokens if has_prefix_cache else max(batch_tokens, int(index["length"].max()))
    batch_bytes = largest_batch * (states + max(in_a_layer, in_the_codec)) + _LOGIT_BYTES
    return {
        "weight_bytes": pretrained.weight_bytes(),
        "device_memory_bytes": pretrained.weight_bytes() + batch_bytes,
        "flops": flops,
        "assumed_tflops": _ASSUMED_TFLOPS,
        "gpu_hours": flops / (_ASSUMED_TFLOPS * 1e12) / 3600,
    }


def in_words(facts: dict[str, Any]) -> dict[str, Any]:
    """Reword the facts for a person, giving each estimate its unit and what it rests on."""
    lines = dict(facts)
    lines["size"] = readable(lines.pop("bytes"))
    free = lines.pop("free_bytes")
    lines["free space"] = "unknown" if free is None else readable(free)
    sizes = {f"--codec {name}": size for name, size in lines.pop("codecs").items() if name in codecs.ID_BY_NAME}
    sizes |= {f"--bits {bits}": size for bits, size in lines.pop("by_bits").items()}
    for choice, size in sizes.items():
        parts = f"{readable(size['fixed_bytes'])} fixed + {readable(size['bytes_per_token'])} a token"
        lines[f"with {choice}"] = f"{readable(size['bytes'])} = {parts}"

    memory = readable(lines.pop("device_memory_bytes"))
    weights = readable(lines.pop("weight_bytes"))
    lines["device memory"] = f"about {memory} for each worker, of which {weights} are weights"

    hours = lines.pop("gpu_hours")
    flops = lines.pop("flops")
    tflops = lines.pop("assumed_tflops")
    hours_in_words = f"{hours:,.2f}" if hours >= 0.01 else "under 0.01"
    lines["GPU-hours"] = f"{hours_in_words}, for {flops:.2g} FLOPs at an assumed {tflops} TFLOP/s"
    return lines
