"""A store of random states, of any size, made with no target.

Every shard has the same content. By default the later ones are hard links to the first one's files, so that a store of
30,000 shards takes little disk.
"""

import math
import os
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from dflash_extract.calibrate.fitting import _remainder_shape, fit_codec
from dflash_extract.write import writer
from dflash_extract.write.arrays import shard_file, skeleton, table_files
from dflash_shared import open_store
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, principal, records
from dflash_shared.store.codecs import EXACT, ID_BY_NAME

CHUNK_ROWS = 64  # a shard holds a whole number of chunks
DISTINCT_ROWS = 1024  # only so many states are drawn and encoded, and a shard repeats them


def synthetic_store(
    path, *, width, layers, codec, shards, documents_per_shard, length, vocab=256, top_k=0, linked=True
):
    """Write a finished store whose documents are all for training, with `length` supervised tokens each."""
    rows = documents_per_shard * length
    codec_ids = {"train": ID_BY_NAME[codec], "val": EXACT}

    def split_of(name, shard_count):
        return {
            "documents": shard_count * documents_per_shard,
            "tokens": shard_count * rows,
            "supervised_tokens": shard_count * rows,
            "shards": shard_count,
            "codec": codec_ids[name],
        }

    manifest = layout.Manifest(
        target=_target_info(width, layers, vocab),
        layers=range(layers),
        top_k=top_k,
        final_hidden=False,
        shard_rows=math.ceil(rows / CHUNK_ROWS) * CHUNK_ROWS,
        splits={"train": split_of("train", shards), "val": split_of("val", 0)},
        sources=[{"file": "synthetic", "sha256": "", "sampling": None}],
        documents_sha256="",
        chat_template=None,
        settings={"codec": codec},
        versions={},
    ).identified()

    torch.manual_seed(0)
    mean = torch.zeros(layers, width)
    std = torch.ones(layers, width)
    coder = fit_codec(codec_ids["train"], mean, std)
    tensors = {
        "statistics/mean": mean,
        "statistics/std": std,
        "target/embedding": torch.empty(vocab, width, dtype=torch.bfloat16).normal_(0, 0.02),
        "statistics/token_counts": torch.zeros(vocab, dtype=torch.long),
    }
    tensors |= {f"codec/{name}": table for name, table in coder.tables.items()}
    tables = {name: layout.to_stored(tensor) for name, tensor in tensors.items()}
    tables["train/documents"] = _document_index(shards, documents_per_shard, length, manifest.shard_rows)
    tables["val/documents"] = _document_index(0, documents_per_shard, length, manifest.shard_rows)

    for split in layout.SPLITS:
        numbers = np.arange(len(tables[f"{split}/documents"]))
        tables[f"{split}/answers"] = _answer_table(len(numbers), length)
        tables[f"{split}/conversations"] = numbers
        tables[f"{split}/keys"] = np.stack([numbers, numbers], axis=1)

    _write(path, manifest, tables, _random_shard(manifest, coder, rows), linked)
    return path


def recipe_store(path, shards=1, length=2048, final_hidden=False, bits=None):
    """Open a store with the 27B target's shapes. Only its embedding is smaller than the manifest says."""
    shape = {"width": 5120, "layers": 5, "codec": "int4", "vocab": 32768, "top_k": 32}
    store = open_store(synthetic_store(path, shards=shards, documents_per_shard=4, length=length, **shape))
    store.manifest.target = store.manifest.target.model_copy(update={"vocab_size": 248_320, "spare_token_ids": [0]})
    store.token_counts = lambda: torch.zeros(248_320, dtype=torch.long)
    read = store.read

    def read_with_other_arrays(split, index, layers, extras=()):
        document = read(split, index, layers, () if final_hidden else extras)
        if final_hidden:
            document = replace(document, final_hidden=torch.zeros(length, 5120, dtype=torch.bfloat16))
        if bits:
            row = torch.zeros(length, principal.token_bytes(bits, 5, 5120), dtype=torch.uint8)
            document = replace(document, encoded=[row], codec=_principal_codec(row.shape[1]))
        return document

    store.manifest.final_hidden = final_hidden
    store.read = read_with_other_arrays
    return store


@cache
def _principal_codec(row_bytes):
    """Tables of the right shapes for `--bits` above 1, with no fit."""
    band_bytes = [256] * len(principal.BAND_DENSITIES)
    remainder_bytes, density = _remainder_shape(5 * 5120, row_bytes)
    shapes = {"mean": (5, 5120), "scale": (5, 5120), "remainder_codebook": (256, density)}
    tables = {name: torch.ones(shape) for name, shape in shapes.items()} | {"layer_place": torch.arange(5)}
    tables["codebooks"] = torch.ones(256, sum(principal.BAND_DENSITIES))
    tables["joint_basis"] = torch.zeros(5, 5120, 256 * sum(principal.BAND_DENSITIES), dtype=torch.bfloat16)
    return principal.Principal(tables | {"band_bytes": torch.tensor([*band_bytes, remainder_bytes, 0])})


def _target_info(width, layers, vocab):
    unknown = {name: None for name, field in layout.TargetInfo.model_fields.items() if field.is_required()}
    names = dict.fromkeys(("model", "fingerprint", "model_type", "dtype"), "synthetic")
    sizes = {"num_layers": layers + 3, "width": width, "vocab_size": vocab, "stop_token_ids": [], "spare_token_ids": []}
    head = {"embedding_scale": 1, "logit_scale": 1, "tied_head": True, "head_bias": False}
    return unknown | names | sizes | head


def _document_index(shards, documents_per_shard, length, shard_rows):
    index = np.zeros(shards * documents_per_shard, layout.DOCUMENT)
    shard, place_in_shard = np.divmod(np.arange(len(index)), documents_per_shard)
    index["start"] = shard * shard_rows + place_in_shard * length
    index["length"] = length
    index["supervised"] = length
    index["anchors"] = length - 1
    return structured_to_unstructured(index)


def _answer_table(documents, length):
    """Each document is one answer. They have hashes of their own, or training would learn the copies only once."""
    answers = np.zeros(documents, layout.ANSWER)
    answers["document"] = answers["hash"] = np.arange(documents)
    answers["end"] = length
    return structured_to_unstructured(answers)


def _random_shard(manifest, coder, rows):
    """Return the rows of one shard, by the name of their array."""
    vocab = manifest.target.vocab_size
    states = coder.encode(torch.randn(min(rows, DISTINCT_ROWS), len(manifest.layers), manifest.target.width))
    arrays = {"tokens": torch.randint(vocab, (rows,), dtype=torch.int32), "loss_mask": torch.ones(rows, dtype=bool)}
    for layer in manifest.layers:
        arrays[layout.hidden_array(layer)] = states[layer][torch.arange(rows) % DISTINCT_ROWS]
    if manifest.top_k:
        # Consecutive ids from a random start, so that no row names a token twice.
        first_ids = torch.randint(vocab, (rows, 1))
        arrays["teacher_ids"] = ((first_ids + torch.arange(manifest.top_k)) % vocab).int()
        arrays["teacher_logprobs"] = torch.randn(rows, manifest.top_k + 1).log_softmax(1).half()
    return arrays


def _write(path, manifest, tables, shard_arrays, linked):
    """Write the files and the commit records, as extraction would."""

    def file_at(key):
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        return path / key

    files_by_record = {records.PLAN: {}}
    files_by_record |= {records.shard_record(*shard): {} for shard in manifest.shards()}

    planned_files = list(skeleton(manifest))
    for name, table in tables.items():
        planned_files += table_files(name, table)
    for key, content in planned_files:
        file_at(key).write_bytes(content)
        files_by_record[records.PLAN][key] = records.stamp(content)

    for name, values in shard_arrays.items():
        first_key, content = shard_file(manifest, "train", name, 0, layout.to_stored(values))
        stamp = records.stamp(content)
        for shard in range(manifest.splits["train"].shards):
            key = layout.shard_key(f"train/{name}", shard, values.ndim)
            if linked and shard > 0:
                os.link(path / first_key, file_at(key))
            else:
                file_at(key).write_bytes(content)
            record = records.PLAN if name in layout.PLANNED else records.shard_record("train", shard)
            files_by_record[record][key] = stamp

    for record, files in files_by_record.items():
        body = {"record": record, "id": manifest.id, "files": files}
        body |= {"manifest": planned_files[0][1].decode()} if record == records.PLAN else {}
        file_at(records.record_key(record)).write_bytes(records.seal(body))
    writer.finish(Location(path), manifest)
