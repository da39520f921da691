"""`dflash-extract run --dry-run`: tokenise the data, and estimate the store's size and cost. No weights are loaded."""

from typing import Any

import numpy as np

from dflash_extract.calibrate.coding import NEW_CODECS, Coding
from dflash_extract.checkpoint.info import gpu_needs
from dflash_extract.engines.batching import default_batch_tokens
from dflash_extract.engines.transformers.packing import is_packed_family
from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.destination import find_destination
from dflash_extract.plan.plan import make_plan
from dflash_extract.plan.request import resolve_request
from dflash_extract.settings import ExtractSettings
from dflash_extract.write.sizing import data_bytes, fixed_bytes, free_bytes, readable
from dflash_shared.store import codecs, principal

_LISTED_BITS = (1.5, 1.0, 0.6)


def dry_run(settings: ExtractSettings) -> dict[str, Any]:
    """Return the facts that `--json` prints. The request is checked as for a real run, except for its GPUs."""
    if settings.device in ("auto", "cuda"):  # this need not be the machine that has them
        settings = settings.model_copy(update={"device": "cpu", "gpus_per_worker": None})
    elif settings.device.startswith("cuda:"):
        settings = settings.model_copy(update={"device": "cpu"})
    with data_files(settings) as files:
        request = resolve_request(settings, files)
        destination = find_destination(request)
        with make_plan(request, destination) as plan:
            manifest, documents = plan.manifest, plan.documents
    settings, config, own = request.settings, request.pretrained.text_config, destination.coding
    index = np.concatenate(list(documents.values()))
    tokens = int(index["length"].sum())

    others = []
    if not destination.earlier:  # an appended part has no choice
        shape = (len(request.layers), config.hidden_size)
        others = [Coding.for_new_store(name, None, *shape) for name in NEW_CODECS]
        for bits in _LISTED_BITS:
            if principal.token_bytes(bits, *shape) >= principal.MIN_TOKEN_BYTES:
                others.append(Coding.for_new_store(None, bits, *shape))
    sizes = {}
    for coding in (*others, own):
        coded = coding.applied_to(manifest)
        fixed, data = fixed_bytes(coded), data_bytes(coded, documents)
        sizes[coding] = {"bytes": fixed + data, "fixed_bytes": fixed, "bytes_per_token": data / tokens}

    batch_tokens = settings.batch_tokens or default_batch_tokens("cuda")  # the estimates are for a GPU on any machine
    caches_prefixes = settings.engine == "transformers" and settings.pack and is_packed_family(config)
    return {
        **manifest.rows,
        "documents": len(index),
        "tokens": tokens,
        "stored_tokens": sum(split.rows for split in manifest.splits.values()),
        "supervised_tokens": int(index["supervised"].sum()),
        "sources": manifest.source_counts,
        "serving_engines": request.serving_engines,
        "layers": request.layers,
        "codec": own.name,
        "bits": settings.bits,
        "shards": len(manifest.shards()),
        "bytes": sizes[own]["bytes"],
        "free_bytes": free_bytes(request.store),
        "codecs": {coding.name: size for coding, size in sizes.items() if not coding.bits or coding == own},
        "by_bits": {f"{coding.bits:g}": size for coding, size in sizes.items() if coding.bits},
        **gpu_needs(request.pretrained, index, len(request.layers), batch_tokens, settings.top_k, caches_prefixes),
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
