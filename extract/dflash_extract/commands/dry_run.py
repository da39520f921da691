"""`dflash-extract run --dry-run`: plan the store, and report its size and cost. No weights are loaded."""

from typing import Any

from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.coding import Coding
from dflash_extract.plan.destination import Destination, find_destination
from dflash_extract.plan.plan import Plan, make_plan
from dflash_extract.plan.planning import coding_of, estimated_size
from dflash_extract.plan.request import Request, resolve_request
from dflash_extract.plan.sizing import Size, free_bytes, readable
from dflash_extract.settings import ExtractSettings
from dflash_extract.target.batching import default_batch_tokens
from dflash_extract.target.estimates import gpu_needs
from dflash_extract.target.packing import is_packed_family
from dflash_shared.store import codecs, lookup, principal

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
            return _facts(request, destination, plan)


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
    rate = lines.pop("assumed_tflops")
    hours_in_words = f"{hours:,.2f}" if hours >= 0.01 else "under 0.01"
    lines["GPU-hours"] = f"{hours_in_words}, for {flops:.2g} FLOPs at an assumed {rate} TFLOP/s"
    return lines


def _codings_to_compare(request: Request, destination: Destination) -> list[Coding]:
    """Return every `--codec`, some values of `--bits`, and the request's own coding. An appended part has no choice."""
    codings = []
    if not destination.earlier:
        shape = (len(request.layers), request.pretrained.text_config.hidden_size)
        codings = [Coding.for_new_store(name, None, *shape) for name in codecs.ID_BY_NAME]
        for bits in _LISTED_BITS:
            if principal.row_bytes(bits, *shape) >= principal.SMALLEST_ROW:
                codings.append(Coding.for_new_store(None, bits, *shape))
    return [*codings, coding_of(request, destination)]


def _size_facts(size: Size, tokens: int) -> dict[str, float]:
    return {"bytes": size.total, "fixed_bytes": size.fixed, "bytes_per_token": size.data / tokens}


def _facts(request: Request, destination: Destination, plan: Plan) -> dict[str, Any]:
    settings = request.settings
    index = plan.all_documents()
    tokens = int(index["length"].sum())
    codings = _codings_to_compare(request, destination)
    sizes = {coding: _size_facts(estimated_size(request, destination, plan, coding), tokens) for coding in codings}
    own = coding_of(request, destination)
    batch_tokens = settings.batch_tokens or default_batch_tokens("cuda")  # the estimates are for a GPU on any machine
    shares_work = (
        settings.engine == "transformers" and settings.pack and is_packed_family(request.pretrained.text_config)
    )
    return {
        **plan.corpus.tally,
        "documents": len(index),
        "tokens": tokens,
        "stored_tokens": int(lookup.own_lengths(index).sum()),
        "supervised_tokens": int(index["supervised"].sum()),
        "sources": lookup.count_by_source(plan.sources, index),
        "serving_engines": request.serving_engines,
        "layers": request.layers,
        "codec": own.name,
        "bits": settings.bits,
        "shards": sum(split.shards for split in plan.splits.values()),
        "bytes": sizes[own]["bytes"],
        "free_bytes": free_bytes(request.store),
        "codecs": {coding.name: size for coding, size in sizes.items() if not coding.bits or coding == own},
        "by_bits": {f"{coding.bits:g}": size for coding, size in sizes.items() if coding.bits},
        **gpu_needs(request.pretrained, index, len(request.layers), batch_tokens, settings.top_k, shares_work),
    }
