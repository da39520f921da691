"""A store of random states, of any size, with no target. Its shards are hard links to the first one's files."""

import os

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from dflash_extract.plan.fitting import fit_codec
from dflash_extract.plan.planning import split_codecs
from dflash_extract.store import writer
from dflash_extract.store.arrays import shard_file, skeleton, table_files
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, records


def synthetic_store(
    path, *, width, layers, codec, shards, documents_per_shard, length, vocab=256, top_k=0, linked=True
):
    rows = documents_per_shard * length
    shard_rows, ids = -(-rows // 64) * 64, split_codecs(codec)
    sizes = {"num_layers": layers + 3, "width": width, "vocab_size": vocab, "stop_token_ids": [], "spare_token_ids": []}
    names = dict.fromkeys(("model", "fingerprint", "model_type", "dtype"), "synthetic")
    ends = {"embedding_scale": 1, "logit_scale": 1, "tied_head": True, "head_bias": False}
    manifest = layout.Manifest(
        target=dict.fromkeys(layout.TargetInfo.model_fields) | sizes | names | ends,
        layers=range(layers),
        top_k=top_k,
        final_hidden=False,
        shard_rows=shard_rows,
        splits={
            split: {"documents": n * documents_per_shard, "tokens": n * rows, "supervised_tokens": n * rows}
            | {"shards": n, "codec": ids[split]}
            for split, n in (("train", shards), ("val", 0))
        },
        sources=[{"file": "synthetic", "sha256": "", "sampling": None}],
        documents_sha256="",
        chat_template=None,
        settings={"codec": codec},
        versions={},
    ).identified()

    index = np.zeros(shards * documents_per_shard, layout.DOCUMENT)
    number = np.arange(len(index))
    index["start"] = number // documents_per_shard * shard_rows + number % documents_per_shard * length
    index["length"], index["supervised"], index["anchors"] = length, length, length - 1
    torch.manual_seed(0)
    mean, std = torch.zeros(layers, width), torch.ones(layers, width)
    coder = fit_codec(ids["train"], mean, std)
    tables = {
        "statistics/mean": mean,
        "statistics/std": std,
        "target/embedding": torch.empty(vocab, width, dtype=torch.bfloat16).normal_(0, 0.02),
    }
    tables |= {"statistics/token_counts": torch.zeros(vocab, dtype=torch.long)}
    tables |= {f"codec/{name}": table for name, table in coder.tables.items()}
    tables = {name: layout.to_stored(table) for name, table in tables.items()}
    tables |= {"train/documents": structured_to_unstructured(index), "val/documents": np.zeros((0, 7), np.int64)}
    states = coder.encode(torch.randn(min(rows, 1024), layers, width))
    arrays = {"tokens": torch.randint(vocab, (rows,), dtype=torch.int32), "loss_mask": torch.ones(rows, dtype=bool)}
    arrays |= {layout.hidden_array(layer): states[layer][torch.arange(rows) % 1024] for layer in range(layers)}
    if top_k:  # a run of ids from a random start, so that a row of them has no repeats
        arrays["teacher_ids"] = ((torch.randint(vocab, (rows, 1)) + torch.arange(top_k)) % vocab).int()
        arrays["teacher_logprobs"] = torch.randn(rows, top_k + 1).log_softmax(1).half()

    def put(key, content, like=None):
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        os.link(path / like, path / key) if like and linked else (path / key).write_bytes(content)

    stamps = {name: {} for name in (records.PLAN, *(records.shard_record(*shard) for shard in manifest.shards()))}
    for key, content in (*skeleton(manifest), *(file for item in tables.items() for file in table_files(*item))):
        put(key, content)
        stamps[records.PLAN][key] = records.stamp(content)
    for name, values in arrays.items():
        first, content = shard_file(manifest, "train", name, 0, layout.to_stored(values))
        stamp = records.stamp(content)
        for shard in range(shards):
            key = layout.shard_key(f"train/{name}", shard, values.ndim)
            put(key, content, like=shard and first)
            stamps[records.PLAN if name in layout.PLANNED else records.shard_record("train", shard)][key] = stamp
    for name, files in stamps.items():
        put(records.record_key(name), records.seal({"record": name, "id": manifest.id, "files": files}))
    writer.finish(Location(path), manifest)
    return path
