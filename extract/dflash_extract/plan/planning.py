"""Turning a plan into the files that a part has before its first shard is computed.

They are the manifest, the tables that all shards share, and each document's tokens, loss mask and place. With these in
the store, a worker needs none of the user's files. `draft` says which of them can be written without the target.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from itertools import chain, starmap

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from dflash_extract.plan import sizing
from dflash_extract.plan.appending import warn_if_coded_worse
from dflash_extract.plan.coding import Coding
from dflash_extract.plan.destination import Destination
from dflash_extract.plan.draft import (
    Draft,
    delete_draft,
    has_whole_files,
    save_draft,
    tokenizer_hash,
)
from dflash_extract.plan.fitting import fit_to_statistics, measure_for_codec
from dflash_extract.plan.plan import Plan, make_plan
from dflash_extract.plan.request import Request
from dflash_extract.plan.statistics import sample_documents, sampled_length
from dflash_extract.store import writer
from dflash_extract.store.arrays import File, shard_file, skeleton, table_files, token_descriptions
from dflash_extract.target.info import provisional_target, target_info
from dflash_extract.target.runner import Runner
from dflash_extract.target.states import require_finite
from dflash_shared.errors import DFlashError
from dflash_shared.store import layout, lookup, records
from dflash_shared.store.layout import Manifest, SplitInfo
from dflash_shared.store.part import Part, open_part
from dflash_shared.terminal import note


def write_draft(request: Request, destination: Destination) -> None:
    """`--plan-only`: write all of the plan that needs no weights, unless the part has that much already."""
    part = destination.location
    if records.committed(part) or _usable_draft(request, destination):
        note(f"{part} is planned already")
        return
    with make_plan(request, destination) as plan:
        _require_room(request, destination, plan)
        draft = _new_draft(request, destination, plan)
        save_draft(part, draft, chain(token_descriptions(draft.manifest), _document_files(plan, draft.manifest)))


def write_plan(request: Request, destination: Destination, load_target: Callable[[], Runner]) -> Part:
    """Write, complete or repair the part's plan if it needs that, and open the part."""
    part = destination.location
    draft = _usable_draft(request, destination)
    if draft:
        make_files = partial(_target_files, request, destination, draft, load_target)
    else:
        make_files = partial(_all_files, request, destination, load_target)
    written = draft.written if draft else None
    writer.ensure_plan(part, make_files, destination.first_part, recheck=request.settings.recheck, written=written)
    delete_draft(part)
    return open_part(request.store, destination.number)


def _usable_draft(request: Request, destination: Destination) -> Draft | None:
    draft = destination.draft
    if draft and request.settings.recheck and not has_whole_files(destination.location, draft):
        note(f"{destination.location}: a file that --plan-only wrote is damaged, so the data is tokenised again")
        return None
    return draft


def _all_files(request: Request, destination: Destination, load_target: Callable[[], Runner]) -> Iterator[File]:
    """Yield the files, the manifest first, and only once the data, the disk and the target have passed every check."""
    with make_plan(request, destination) as plan:
        if not records.committed(destination.location):
            _require_room(request, destination, plan)
        draft = _new_draft(request, destination, plan)
        yield from _target_files(request, destination, draft, load_target)
        yield from _document_files(plan, draft.manifest)


def _target_files(
    request: Request, destination: Destination, draft: Draft, load_target: Callable[[], Runner]
) -> Iterator[File]:
    """Yield the files that need the loaded target: the manifest, the arrays' descriptions and the shared tables."""
    target = load_target()
    manifest = _completed_manifest(request, draft, target)
    if destination.begun and records.committed(destination.location):  # so this is a repair
        if manifest.id != destination.begun.id:
            raise DFlashError(f"{request.data_name} no longer gives the tokens in {destination.location}; extract anew")
        manifest = destination.begun  # it may record other versions and kernels, and its bytes must not change

    tables = {}
    if destination.first_part is None:  # an appended part uses the first one's
        tables = _measured_tables(draft, manifest, target) | _target_tables(manifest, target)
    elif manifest.splits["train"].documents:
        warn_if_coded_worse(request, destination.first_part, draft.sample_tokens, target)
    yield from skeleton(manifest)
    for name, table in tables.items():
        yield from table_files(name, layout.to_stored(table))


def _document_files(plan: Plan, manifest: Manifest) -> Iterator[File]:
    """Yield the files that follow from the data alone."""
    yield from table_files("statistics/token_counts", plan.corpus.token_counts)
    for split in plan.splits:
        yield from _split_files(plan, manifest, split)


def _require_room(request: Request, destination: Destination, plan: Plan) -> None:
    size = estimated_size(request, destination, plan, coding_of(request, destination))
    sizing.require_room(request.store, size.total)


def coding_of(request: Request, destination: Destination) -> Coding:
    """An appended part keeps the store's sizes, which may have been chosen before `convert` dropped layers."""
    if destination.first_part is not None:
        return Coding.of(destination.first_part.manifest)
    settings = request.settings
    width = request.pretrained.text_config.hidden_size
    return Coding.for_new_store(settings.codec, settings.bits, len(request.layers), width)


def estimated_size(request: Request, destination: Destination, plan: Plan, coding: Coding) -> sizing.Size:
    """Estimate what the part would take on disk with this codec."""
    pretrained = request.pretrained
    shape = sizing.TokenShape(
        width=pretrained.text_config.hidden_size,
        layers=len(request.layers),
        top_k=request.settings.top_k,
        final_hidden=request.settings.final_hidden,
        coding=coding,
    )
    indexes = {split: plan.documents(split) for split in plan.splits}
    data = sizing.data_bytes(indexes, shape)
    if destination.first_part is not None:
        return sizing.Size(fixed=0, data=data)
    tied_head = getattr(pretrained.config, "tie_word_embeddings", False)
    return sizing.Size(fixed=sizing.table_bytes(pretrained.vocab_size, tied_head, shape), data=data)


def _new_draft(request: Request, destination: Destination, plan: Plan) -> Draft:
    manifest = _provisional_manifest(request, destination, plan)
    split = "train" if plan.splits["train"].shards else "val"
    positions = sample_documents(manifest.splits[split], manifest.covariance_channels)
    chosen = [plan.in_corpus(split, index) for index in positions.tolist()]
    longest = sampled_length(manifest.format_version)
    sample = [(manifest.name_of(document), plan.corpus.tokens(document)[:longest].tolist()) for document in chosen]
    return Draft(manifest, sample, tokenizer_hash(request.pretrained))


def _provisional_manifest(request: Request, destination: Destination, plan: Plan) -> Manifest:
    settings = request.settings
    pretrained = request.pretrained
    previous_id = destination.earlier[-1].manifest.id if destination.earlier else None
    coding = coding_of(request, destination)
    version = destination.format_version
    return Manifest(
        format_version=version,
        previous_id=previous_id,
        target=provisional_target(pretrained),
        target_config=pretrained.config_values,
        layers=request.layers,
        top_k=settings.top_k,
        final_hidden=settings.final_hidden,
        **coding.manifest_fields(),
        shard_rows=plan.shard_rows,
        splits={split: _split_info(plan, split, coding.codec_of(split), version) for split in plan.splits},
        sources=plan.corpus.sources,
        source_counts=lookup.count_by_source(plan.corpus.sources, plan.all_documents()),
        data_sha256=request.data_sha256,
        rows=plan.corpus.tally,
        documents_sha256=plan.corpus.digest,
        chat_template=pretrained.template,
        template_date=pretrained.template_date,
        settings=settings.recorded_settings(version),
        versions=_versions(),
    )


def _completed_manifest(request: Request, draft: Draft, target: Runner) -> Manifest:
    """Add all that depends on the weights, or on the machine that runs them."""
    facts = {
        "target": target_info(request.pretrained, target.dtype, target.embedding, target.head),
        "target_config": request.pretrained.config_values,
        "versions": _versions(),
        "kernels": target.kernels,
    }
    return draft.manifest.model_copy(update=facts).identified()


def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("dflash-offline", "torch", "transformers")}


def _split_info(plan: Plan, split: str, codec_id: str, version: int) -> SplitInfo:
    documents = plan.documents(split)
    return SplitInfo(
        documents=len(documents),
        tokens=int(documents["length"].sum()),
        supervised_tokens=int(documents["supervised"].sum()),
        shards=plan.splits[split].shards,
        codec=codec_id,
        stored_tokens=int(lookup.own_lengths(documents).sum()) if version > 1 else None,
    )


def _measured_tables(draft: Draft, manifest: Manifest, target: Runner) -> dict[str, Tensor]:
    """Run the target on a sample of the documents, for the states' statistics and the codec's tables."""

    def hidden_states(name: str, tokens: list[int]) -> Tensor:
        states = target.forward([torch.tensor(tokens, dtype=torch.int32)])
        require_finite(states.is_finite(), name)
        return states.hidden

    statistics = measure_for_codec(manifest, draft.sample_tokens, starmap(hidden_states, draft.sample))
    codec = fit_to_statistics(manifest, statistics, target.device)
    codec_tables = {f"codec/{name}": table for name, table in codec.tables.items()}
    return {"statistics/mean": statistics.mean, "statistics/std": statistics.std} | codec_tables


def _target_tables(manifest: Manifest, target: Runner) -> dict[str, Tensor]:
    """The embedding and the head, so that training needs no copy of the target."""
    weights = {"target/embedding": target.embedding.weight}
    if not manifest.target.tied_head:
        weights["target/head"] = target.head.weight
    if target.head.bias is not None:
        weights["target/head_bias"] = target.head.bias
    return {name: _in_bfloat16_if_exact(weight) for name, weight in weights.items()}


def _in_bfloat16_if_exact(weight: Tensor) -> Tensor:
    """A bfloat16 checkpoint that runs in float32 on a CPU is thus stored at its original size."""
    weight = weight.detach().cpu()
    if torch.equal(weight.bfloat16().to(weight.dtype), weight):
        return weight.bfloat16()
    return weight


def _split_files(plan: Plan, manifest: Manifest, split: str) -> Iterator[File]:
    """Yield each shard's tokens and loss masks, and then the split's tables of documents and answers."""
    documents = plan.documents(split)
    for shard, members in enumerate(lookup.members_by_shard(documents, plan.splits[split].shards, plan.shard_rows)):
        tokens = []
        loss_masks = []
        for index in members:
            own = slice(documents["borrowed"][index], None)
            tokens.append(plan.corpus.tokens(plan.in_corpus(split, index))[own])
            loss_masks.append(plan.corpus.loss_mask(plan.in_corpus(split, index))[own])
        yield shard_file(manifest, split, "tokens", shard, np.concatenate(tokens))
        yield shard_file(manifest, split, "loss_mask", shard, np.concatenate(loss_masks))

    table = structured_to_unstructured(documents)
    if manifest.format_version == 1:
        yield from table_files(f"{split}/documents", table[:, : layout.VERSION_1_COLUMNS])
        return
    yield from table_files(f"{split}/documents", table)
    yield from table_files(f"{split}/answers", structured_to_unstructured(plan.answers(split)))
