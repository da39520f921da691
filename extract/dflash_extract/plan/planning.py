"""Turning a plan into the files that a part has before its first shard is computed.

They are the manifest, the tables that all shards share, and each document's tokens, loss mask and place. With these in
the store, a worker needs none of the user's files.
"""

from collections.abc import Callable, Iterator
from importlib.metadata import version

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from dflash_extract.plan import sizing
from dflash_extract.plan.destination import Destination
from dflash_extract.plan.fitting import fit_codec
from dflash_extract.plan.plan import Plan, make_plan
from dflash_extract.plan.request import Request
from dflash_extract.plan.statistics import JOINT_SAMPLE_TOKENS, measure_states, sample_documents
from dflash_extract.store.arrays import File, shard_file, skeleton, table_files
from dflash_extract.target.forward import Target
from dflash_extract.target.info import target_info
from dflash_extract.target.states import require_finite
from dflash_shared.errors import DFlashError
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.layout import Manifest, SplitInfo


def plan_files(request: Request, destination: Destination, load_target: Callable[[], Target]) -> Iterator[File]:
    """Yield the files, the manifest first, and only once the data, the disk and the target have passed every check."""
    with make_plan(request, destination.earlier) as plan:
        is_repair = bool(records.committed(destination.location))
        if not is_repair:
            size = estimated_size(request, destination, plan, request.settings.codec)
            sizing.require_room(request.store, size.total)

        target = load_target()
        manifest = _new_manifest(request, destination, plan, target)
        if is_repair and destination.begun:
            if manifest.id != destination.begun.id:
                raise DFlashError(
                    f"{request.data_name} no longer gives the tokens in {destination.location}; extract anew"
                )
            manifest = destination.begun  # it may record other versions and kernels, and its bytes must not change

        tables = {}
        if destination.first_part is None:  # an appended part uses the first one's
            tables = _measured_tables(plan, manifest, target) | _target_tables(manifest, target)
        tables["statistics/token_counts"] = torch.from_numpy(plan.corpus.token_counts)

        yield from skeleton(manifest)
        for name, table in tables.items():
            yield from table_files(name, layout.to_stored(table))
        for split in plan.splits:
            yield from _split_files(plan, manifest, split)


def split_codecs(name: str) -> dict[str, str]:
    """Each split's codec for `--codec NAME`. A served drafter sees exact states, so it is validated on them."""
    return {"train": codecs.ID_BY_NAME[name], "val": codecs.EXACT}


def estimated_size(request: Request, destination: Destination, plan: Plan, codec_name: str) -> sizing.Size:
    """Estimate what the part would take on disk with this codec."""
    pretrained = request.pretrained
    shape = sizing.TokenShape(
        width=pretrained.text_config.hidden_size,
        layers=len(request.layers),
        top_k=request.settings.top_k,
        final_hidden=request.settings.final_hidden,
        joint_components=_joint_components(request, destination, codec_name),
    )
    indexes = {split: plan.documents(split) for split in plan.splits}
    data = sizing.data_bytes(indexes, split_codecs(codec_name), shape)
    if destination.first_part is not None:
        return sizing.Size(fixed=0, data=data)
    tied_head = getattr(pretrained.config, "tie_word_embeddings", False)
    return sizing.Size(fixed=sizing.table_bytes(pretrained.vocab_size, tied_head, shape), data=data)


def _joint_components(request: Request, destination: Destination, codec_name: str) -> int:
    """An appended part keeps the store's number, which may have been chosen before `convert` dropped layers."""
    if destination.first_part is not None:
        return destination.first_part.manifest.joint_components
    width = request.pretrained.text_config.hidden_size
    return codecs.joint_components(codecs.ID_BY_NAME[codec_name], len(request.layers), width)


def _new_manifest(request: Request, destination: Destination, plan: Plan, target: Target) -> Manifest:
    settings = request.settings
    pretrained = request.pretrained
    previous_id = destination.earlier[-1].manifest.id if destination.earlier else None
    codec_ids = split_codecs(settings.codec)
    return Manifest(
        previous_id=previous_id,
        target=target_info(pretrained, target.dtype, target.embedding, target.head),
        target_config=pretrained.config_values,
        layers=request.layers,
        top_k=settings.top_k,
        final_hidden=settings.final_hidden,
        joint_components=_joint_components(request, destination, settings.codec),
        shard_rows=plan.shard_rows,
        splits={split: _split_info(plan, split, codec_ids[split]) for split in plan.splits},
        sources=plan.corpus.sources,
        data_sha256=request.data_sha256,
        rows=plan.corpus.tally,
        documents_sha256=plan.corpus.digest,
        chat_template=pretrained.template,
        template_date=pretrained.template_date,
        settings={name: value for name, value in settings.result_settings().items() if value is not None},
        versions={name: version(name) for name in ("dflash-offline", "torch", "transformers")},
        kernels=target.kernels,
    ).identified()


def _split_info(plan: Plan, split: str, codec_id: str) -> SplitInfo:
    documents = plan.documents(split)
    return SplitInfo(
        documents=len(documents),
        tokens=int(documents["length"].sum()),
        supervised_tokens=int(documents["supervised"].sum()),
        shards=plan.splits[split].shards,
        codec=codec_id,
    )


def _measured_tables(plan: Plan, manifest: Manifest, target: Target) -> dict[str, Tensor]:
    """Run the target on a sample of the documents, for the states' statistics and the codec's tables."""
    split = "train" if plan.splits["train"].shards else "val"
    documents = plan.documents(split)
    sample = documents[sample_documents(len(documents))]

    def hidden_states(document: np.void) -> Tensor:
        states = target.forward([torch.tensor(plan.corpus.tokens(document))])
        require_finite(states.is_finite(), manifest.name_of(document))
        return states.hidden

    kept_of_each = JOINT_SAMPLE_TOKENS // len(sample) if manifest.joint_components else 0
    statistics = measure_states(map(hidden_states, sample), kept_of_each)
    codec_id = manifest.splits["train"].codec
    codec = fit_codec(codec_id, statistics.mean, statistics.std, statistics.sample, target.device)
    codec_tables = {f"codec/{name}": table for name, table in codec.tables.items()}
    return {"statistics/mean": statistics.mean, "statistics/std": statistics.std} | codec_tables


def _target_tables(manifest: Manifest, target: Target) -> dict[str, Tensor]:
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
    """Yield each shard's tokens and loss masks, and then the split's index of documents."""
    placed = plan.splits[split]
    documents = plan.documents(split)
    for shard in range(placed.shards):
        members = documents[layout.shard_members(placed.starts, shard, plan.shard_rows)]
        tokens = np.concatenate([plan.corpus.tokens(document) for document in members])
        loss_mask = np.concatenate([plan.corpus.loss_mask(document) for document in members])
        yield shard_file(manifest, split, "tokens", shard, tokens)
        yield shard_file(manifest, split, "loss_mask", shard, loss_mask)
    documents["start"] = placed.starts  # in the store, it counts the rows of the split's arrays
    yield from table_files(f"{split}/documents", structured_to_unstructured(documents))
