"""Turning a plan into the files that a part has before its first shard is computed.

They are the manifest, the tables that all shards share, and each document's tokens, loss mask and place. With these in
the store, a worker needs none of the user's files. `draft` says which of them can be written without the target.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from dflash_extract.calibrate.fitting import appended_tables, fit_to_statistics, measure_for_codec, stored_tables
from dflash_extract.calibrate.sample import Sample, computed_by, draw_sample, sample_of
from dflash_extract.chat.encoder import Encoder
from dflash_extract.plan import earlier_formats, sizing
from dflash_extract.plan.coding import Coding
from dflash_extract.plan.destination import Destination
from dflash_extract.plan.draft import (
    Draft,
    delete_draft,
    has_whole_files,
    save_draft,
    tokenizer_hash,
)
from dflash_extract.plan.plan import Plan, make_plan
from dflash_extract.plan.request import Request
from dflash_extract.store import writer
from dflash_extract.store.arrays import File, identity_files, shard_file, skeleton, table_files, token_descriptions
from dflash_extract.store.damage import intact_record
from dflash_extract.target.batching import default_batch_tokens
from dflash_extract.target.info import provisional_target, target_info
from dflash_extract.target.runner import Runner
from dflash_shared.errors import DFlashError
from dflash_shared.store import layout, lookup, records
from dflash_shared.store.conversations import Conversations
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
        planned = Part(part, stored=layout.StoredManifest(draft.manifest, draft.written))
        make_files = partial(
            _target_files, request, destination, draft, sample_of(planned, draft.manifest), load_target
        )
    else:
        make_files = partial(_all_files, request, destination, load_target)
    written = draft.written if draft else None
    writer.ensure_plan(part, make_files, destination.previous, recheck=request.settings.recheck, written=written)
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
        sample = draw_sample(draft.manifest, partial(_entry_and_tokens, plan))
        manifest = destination.begun if destination.begun and destination.is_of_earlier_format else draft.manifest
        files = [_target_files(request, destination, draft, sample, load_target), _document_files(plan, manifest)]
        if intact_record(destination.location, records.PLAN):
            files.reverse()  # a repair of the tokens need not load the target
        elif destination.is_of_earlier_format:
            earlier_formats.require_same_places(destination, {split: plan.documents(split) for split in plan.splits})
            yield layout.NODE, destination.location.read(layout.NODE) or b""  # as its release wrote it
        yield from chain(*files)


def _entry_and_tokens(plan: Plan, split: str, index: int) -> tuple[np.void, np.ndarray]:
    return plan.documents(split)[index], plan.corpus.tokens(plan.in_corpus(split, index))


def _target_files(
    request: Request, destination: Destination, draft: Draft, sample: Sample, load_target: Callable[[], Runner]
) -> Iterator[File]:
    """Yield the files that need the loaded target: the manifest, the arrays' descriptions and the shared tables."""
    target = load_target()
    manifest = _completed_manifest(request, draft, target)
    if destination.begun and records.committed(destination.location):  # so this is a repair
        if manifest.id != destination.begun.id and not destination.is_of_earlier_format:
            raise DFlashError(f"{request.data_name} no longer gives the tokens in {destination.location}; extract anew")
        manifest = destination.begun  # it may record other versions and kernels, and its bytes must not change

    tables = _measured_tables(request, destination, manifest, sample, target)
    if destination.previous is None:
        tables |= _target_tables(manifest, target)
    yield from skeleton(manifest)
    for name, table in tables.items():
        yield from table_files(name, layout.to_stored(table))


def _document_files(plan: Plan, manifest: Manifest) -> Iterator[File]:
    """Yield the files that follow from the data alone."""
    yield from table_files("statistics/token_counts", plan.token_counts(manifest.target.vocab_size))
    if len(plan.copies):
        yield from table_files("train/copies", plan.copies)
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
    return Draft(_provisional_manifest(request, destination, plan), tokenizer_hash(request.pretrained))


def _provisional_manifest(request: Request, destination: Destination, plan: Plan) -> Manifest:
    settings = request.settings
    pretrained = request.pretrained
    previous_id = destination.earlier[-1].manifest.id if destination.earlier else None
    coding = coding_of(request, destination)
    return Manifest(
        previous_id=previous_id,
        target=provisional_target(pretrained, _stop_ids(request)),
        target_config=pretrained.config_values,
        layers=request.layers,
        top_k=settings.top_k,
        final_hidden=settings.final_hidden,
        **coding.manifest_fields(),
        shard_rows=plan.shard_rows,
        splits={split: _split_info(plan, split, coding.codec_of(split)) for split in plan.splits},
        sources=plan.sources,
        source_counts=lookup.count_by_source(plan.sources, plan.all_documents()),
        data_sha256=request.data_sha256,
        rows=plan.corpus.tally,
        documents_sha256=plan.corpus.digest,
        chat_template=pretrained.template,
        template_date=pretrained.template_date,
        settings=settings.recorded_settings(),
        versions=_versions(),
    )


def _completed_manifest(request: Request, draft: Draft, target: Runner) -> Manifest:
    """Add all that depends on the weights, or on the machine that runs them."""
    facts = {
        "target": target_info(request.pretrained, _stop_ids(request), target.dtype, target.embedding, target.head),
        "target_config": request.pretrained.config_values,
        "versions": _versions(),
        "kernels": target.kernels,
    }
    return draft.manifest.model_copy(update=facts).identified()


def _stop_ids(request: Request) -> list[int]:
    """The checkpoint's stop tokens, and then the chat template's end of turn if it is not among them."""
    return Encoder(request.pretrained, request.settings, request.settings.max_length).turn_ends.stop_ids


def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("dflash-offline", "torch", "transformers")}


def _split_info(plan: Plan, split: str, codec_id: str) -> SplitInfo:
    documents = plan.documents(split)
    return SplitInfo(
        documents=len(documents),
        tokens=int(documents["length"].sum()),
        supervised_tokens=int(documents["supervised"].sum()),
        shards=plan.splits[split].shards,
        codec=codec_id,
        stored_tokens=int(lookup.own_lengths(documents).sum()),
    )


def _measured_tables(
    request: Request, destination: Destination, manifest: Manifest, sample: Sample, target: Runner
) -> dict[str, Tensor]:
    """Run the target on the sample, for the states' statistics and the codec's tables."""
    batch_tokens = default_batch_tokens(target.device.type)
    source = partial(computed_by, target, min(batch_tokens, request.settings.batch_tokens or batch_tokens))
    if destination.previous:
        return appended_tables(manifest, sample, source, destination.previous, destination.location, target.device)
    statistics = measure_for_codec(manifest, sample, source)
    codec = fit_to_statistics(manifest, statistics, target.device)
    return {"statistics/mean": statistics.mean, "statistics/std": statistics.std} | stored_tables(codec)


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

    answers = plan.of_split(split, plan.corpus.answers)
    if manifest.format_version < layout.FORMAT_VERSION:
        yield from earlier_formats.index_files(manifest, split, documents, answers)
        return
    ids, keys, common = plan.conversations
    yield from table_files(f"{split}/documents", documents)
    yield from identity_files(
        split, answers, Conversations(ids[plan.splits[split].members], plan.of_split(split, keys), common)
    )
