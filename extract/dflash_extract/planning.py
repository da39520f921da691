"""Creating a store: everything that is fixed before the first shard is computed."""

import hashlib
import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dflash_extract.documents import Corpus, read_corpus
from dflash_extract.plan import SplitPlan, held_out, place
from dflash_extract.request import Request
from dflash_extract.statistics import channel_statistics, sample_documents
from dflash_extract.target import Target
from dflash_extract.writer import CHUNK_ROWS, StoreWriter
from dflash_shared.errors import DFlashError
from dflash_shared.store import codecs
from dflash_shared.store.layout import Manifest, Source, SplitInfo


def create_store(request: Request) -> None:
    settings = request.settings
    # Beside the store, because the system's temporary folder is often small or in memory.
    beside = settings.store.resolve().parent
    with tempfile.TemporaryDirectory(prefix=".dflash-tokens-", dir=beside, ignore_cleanup_errors=True) as spool:
        corpus = read_corpus(settings.data, request.checkpoint, settings.max_length, Path(spool))
        longest = corpus.index[corpus.index["length"].argmax()]
        if longest["length"] > settings.shard_tokens:
            raise DFlashError(
                f"{settings.data} line {longest['line']} has {longest['length']} tokens, more than a shard; "
                "raise --shard-tokens or lower --max-length"
            )
        shard_rows = -(-settings.shard_tokens // CHUNK_ROWS) * CHUNK_ROWS
        is_val = held_out(corpus.hashes, settings.val_fraction)
        plans = {
            split: place(members, corpus.index["length"][members].tolist(), settings.shard_tokens, shard_rows)
            for split, members in (("train", np.flatnonzero(~is_val)), ("val", np.flatnonzero(is_val)))
        }
        manifest = _manifest(request, corpus, plans, shard_rows)
        tables = _tables(request.target, corpus, plans, manifest)
        StoreWriter(settings.store, manifest).write_plan(corpus, plans, tables)


def _manifest(request: Request, corpus: Corpus, plans: dict[str, SplitPlan], shard_rows: int) -> Manifest:
    settings, target = request.settings, request.target.info()
    identity = json.dumps([corpus.digest, target.fingerprint, settings.binding()], sort_keys=True)
    return Manifest(
        id=hashlib.sha256(identity.encode()).hexdigest()[:32],
        target=target,
        layers=request.layers,
        top_k=settings.top_k,
        final_hidden=settings.final_hidden,
        shard_rows=shard_rows,
        splits={
            split: SplitInfo(
                documents=len(plan.members),
                tokens=int(corpus.index["length"][plan.members].sum()),
                supervised_tokens=int(corpus.index["supervised"][plan.members].sum()),
                shards=plan.shards,
                # A served drafter sees exact states, so it is judged on them.
                codec=(codecs.BF16 if split == "val" else codecs.BY_NAME[settings.codec]).id,
            )
            for split, plan in plans.items()
        },
        sources=[Source(file=str(settings.data), sha256=request.data_sha256, sampling=s) for s in corpus.samplings],
        chat_template=request.checkpoint.template,
        settings=settings.binding(),
        versions={name: version(name) for name in ("dflash-offline", "torch", "transformers")},
    )


def _tables(target: Target, corpus: Corpus, plans: dict[str, SplitPlan], manifest: Manifest) -> dict[str, Tensor]:
    members = plans["train" if plans["train"].shards else "val"].members
    sample = corpus.index[members[sample_documents(len(members))]]
    documents = (torch.tensor(corpus.tokens[each["start"] : each["start"] + each["length"]]) for each in sample)
    mean, std = channel_statistics(target.run([tokens])[0].hidden for tokens in documents)
    weights = {
        "embedding": target.embedding.weight,
        "head": None if manifest.target.tied_head else target.head.weight,
        "head_bias": target.head.bias,
    }
    return {
        "statistics/mean": mean,
        "statistics/std": std,
        "statistics/token_counts": torch.from_numpy(corpus.token_counts),
    } | {f"target/{name}": _smallest_exact(weight) for name, weight in weights.items() if weight is not None}


def _smallest_exact(weight: Tensor) -> Tensor:
    weight = weight.detach().cpu()
    return weight.bfloat16() if torch.equal(weight.bfloat16().to(weight.dtype), weight) else weight
