"""A part's plan: everything that is fixed before its first shard is computed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from dflash_extract.inputs.sources import data_files
from dflash_extract.plan import sizing
from dflash_extract.plan.documents import Corpus, read_corpus
from dflash_extract.plan.fitting import fit_codec
from dflash_extract.plan.plan import SplitPlan, default_batch_tokens, held_out, place
from dflash_extract.plan.request import Request
from dflash_extract.plan.statistics import JOINT_SAMPLE_TOKENS, measure_states, sample_documents
from dflash_extract.settings import ExtractSettings
from dflash_extract.store.arrays import CHUNK_ROWS, File, shard_file, skeleton, table_files
from dflash_extract.target.estimates import gpu_needs
from dflash_shared.errors import DFlashError
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.layout import Manifest, SplitInfo


@dataclass(frozen=True)
class Plan:
    corpus: Corpus
    splits: dict[str, SplitPlan]
    codecs: dict[str, str]
    shard_rows: int

    def documents(self, split: str) -> np.ndarray:
        """A copy of their records, where `start` still counts within the corpus."""
        return self.corpus.index[self.splits[split].members]


def dry_run(settings: ExtractSettings) -> dict[str, Any]:
    with data_files(settings) as files, _planned(request := Request(settings, files)) as plan:
        index, settings = plan.corpus.index, request.settings
        tokens = int(index["length"].sum())
        choices = [settings.codec] if request.earlier else list(codecs.ID_BY_NAME)  # a part has its store's codec
        sizes = {name: _size(request, plan, name) for name in choices}
        batch_tokens = settings.batch_tokens or default_batch_tokens("cuda")
        return {
            **plan.corpus.tally,
            "documents": len(index),
            "tokens": tokens,
            "supervised_tokens": int(index["supervised"].sum()),
            "layers": request.layers,
            "codec": settings.codec,
            "shards": sum(split.shards for split in plan.splits.values()),
            "bytes": sizes[settings.codec].total,
            "free_bytes": sizing.free_bytes(request.store),
            "codecs": {
                name: {"bytes": size.total, "fixed_bytes": size.fixed, "bytes_per_token": size.data / tokens}
                for name, size in sizes.items()
            },
            **gpu_needs(request.pretrained, index, len(request.layers), batch_tokens, settings.top_k),
        }


def plan_files(request: Request) -> Iterator[File]:
    """Nothing is yielded until the data, the disk and the target have all passed their checks."""
    with _planned(request) as plan:
        fixed = bool(records.committed(request.part))  # so this is a repair
        if not fixed:
            sizing.require_room(request.store, _size(request, plan, request.settings.codec).total)
        manifest = _manifest(request, plan)
        if request.begun and fixed:
            if manifest.id != request.begun.id:
                raise DFlashError(f"{request.data_name} no longer gives the tokens in {request.part}; extract anew")
            manifest = request.begun
        tables = {} if request.earlier else _shared_tables(request, plan, manifest)
        tables["statistics/token_counts"] = torch.from_numpy(plan.corpus.token_counts)
        yield from skeleton(manifest)
        for name, table in tables.items():
            yield from table_files(name, layout.to_stored(table))
        for split, placed in plan.splits.items():
            documents = plan.documents(split)
            for shard in range(placed.shards):
                members = documents[layout.shard_members(placed.starts, shard, plan.shard_rows)]
                for name, pieces in zip(layout.PLANNED, zip(*map(plan.corpus.read, members), strict=True), strict=True):
                    yield shard_file(manifest, split, name, shard, np.concatenate(pieces))
            documents["start"] = placed.starts
            yield from table_files(f"{split}/documents", structured_to_unstructured(documents))


def split_codecs(name: str) -> dict[str, str]:
    """A served drafter sees exact states, so it is judged on them."""
    return {"train": codecs.ID_BY_NAME[name], "val": codecs.EXACT}


@contextmanager
def _planned(request: Request) -> Iterator[Plan]:
    settings, folder = request.settings, request.store.folder
    # On the store's disk, because the system's temporary folder is often small or in memory. The file
    # has no name, so not even a kill leaves it behind.
    with tempfile.TemporaryFile(dir=folder if folder and folder.is_dir() else None) as spool:
        stored = {h for part in request.earlier for split in layout.SPLITS for h in part.index(split)["hash"].tolist()}
        corpus = read_corpus(request.files, request.pretrained, settings, spool, stored)
        longest = corpus.index[corpus.index["length"].argmax()]
        if longest["length"] > settings.shard_tokens:
            raise DFlashError(
                f"{corpus.sources[longest['source']].name_of(longest)} has {longest['length']} tokens, "
                "more than a shard; raise --shard-tokens or lower --max-length"
            )
        shard_rows = -(-settings.shard_tokens // CHUNK_ROWS) * CHUNK_ROWS
        held_before = sum(part.manifest.splits["val"].documents for part in request.earlier)
        is_val = held_out(corpus.index["hash"], corpus.families, settings.val_fraction, held_before)
        splits = {
            split: place(members, corpus.index["length"][members].tolist(), settings.shard_tokens, shard_rows)
            for split, members in (("train", np.flatnonzero(~is_val)), ("val", np.flatnonzero(is_val)))
        }
        yield Plan(corpus, splits, split_codecs(settings.codec), shard_rows)


def _size(request: Request, plan: Plan, codec: str) -> sizing.Size:
    settings, pretrained, layers = request.settings, request.pretrained, len(request.layers)
    width, tied = pretrained.text_config.hidden_size, getattr(pretrained.config, "tie_word_embeddings", False)
    indexes = {split: plan.documents(split) for split in plan.splits}
    components = request.joint_components(codec)
    data = sizing.data_bytes(
        indexes, split_codecs(codec), width, layers, settings.top_k, settings.final_hidden, components
    )
    tables = sizing.table_bytes(pretrained.vocab_size, width, tied, layers * components)
    return sizing.Size(fixed=0 if request.earlier else tables, data=data)


def _manifest(request: Request, plan: Plan) -> Manifest:
    settings, corpus, target = request.settings, plan.corpus, request.target.info()
    return Manifest(
        previous_id=request.earlier[-1].manifest.id if request.earlier else None,
        target=target,
        target_config=request.pretrained.config_values,
        layers=request.layers,
        top_k=settings.top_k,
        final_hidden=settings.final_hidden,
        joint_components=request.joint_components(settings.codec),
        shard_rows=plan.shard_rows,
        splits={
            split: SplitInfo(
                documents=len(placed.members),
                tokens=int(plan.documents(split)["length"].sum()),
                supervised_tokens=int(plan.documents(split)["supervised"].sum()),
                shards=placed.shards,
                codec=plan.codecs[split],
            )
            for split, placed in plan.splits.items()
        },
        sources=corpus.sources,
        data_sha256=request.data_sha256,
        rows=corpus.tally,
        documents_sha256=corpus.digest,
        chat_template=request.pretrained.template,
        template_date=request.pretrained.template_date,
        settings={name: value for name, value in settings.result_settings().items() if value is not None},
        versions={name: version(name) for name in ("dflash-offline", "torch", "transformers")},
        kernels=request.target.kernels,
    ).identified()


def _shared_tables(request: Request, plan: Plan, manifest: Manifest) -> dict[str, Tensor]:
    target = request.target
    documents = plan.documents("train" if plan.splits["train"].shards else "val")
    sample = documents[sample_documents(len(documents))]
    kept = JOINT_SAMPLE_TOKENS // len(sample) if manifest.joint_components else 0
    states = (target.run(torch.tensor(plan.corpus.read(each)[0]), manifest.name_of(each)).hidden for each in sample)
    found = measure_states(states, kept)
    weights = {
        "embedding": target.embedding.weight,
        "head": None if manifest.target.tied_head else target.head.weight,
        "head_bias": target.head.bias,
    }
    codec = fit_codec(plan.codecs["train"], found.mean, found.std, found.sample, target.device)
    return (
        {"statistics/mean": found.mean, "statistics/std": found.std}
        | {f"codec/{name}": table for name, table in codec.tables.items()}
        | {f"target/{name}": _smallest_exact(weight) for name, weight in weights.items() if weight is not None}
    )


def _smallest_exact(weight: Tensor) -> Tensor:
    weight = weight.detach().cpu()
    return weight.bfloat16() if torch.equal(weight.bfloat16().to(weight.dtype), weight) else weight
