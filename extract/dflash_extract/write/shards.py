"""Computes shards: the target runs on a shard's documents in batches, and the encoded states are committed.

Three threads overlap, so that the device never waits:

1. The calling thread queues each batch's forward pass, codec and teacher on the device.
2. A `Collector` copies the previous batch's results into the shard's arrays on the host.
3. A writing thread compresses and commits the previous shard.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_extract.engines.batching import (
    MIN_BATCH_TOKENS,
    Batch,
    OwnTokens,
    Tree,
    default_batch_tokens,
    make_batches,
    make_trees,
)
from dflash_extract.engines.compiling import compiled
from dflash_extract.engines.runner import Runner, require_finite
from dflash_extract.engines.teacher import TopKTeacher
from dflash_extract.write.arrays import File, shard_file
from dflash_extract.write.writer import in_background, write_shard
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import codecs, layout, lookup
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_PADDED_LENGTHS = 64  # a packed sequence is padded to one of this many lengths, and most to the longest
_IS_FINITE = "is_finite"  # it is collected like an array, so that checking it does not wait for the device


@dataclass(frozen=True)
class PlannedShard:
    """A shard's input, as the store has it. An *offset* is the index of a stored token in its shard."""

    tokens: Tensor  # [tokens]
    has_teacher: Tensor  # [tokens], whether some document supervises the next token
    trees: list[Tree]
    starts: np.ndarray  # each document's first offset of its own, in rising order
    names: list[str]  # each document's file and line

    def name_of(self, offset: int) -> str:
        return self.names[int(np.searchsorted(self.starts, offset, side="right")) - 1]


def read_planned_shard(part: Part, split: str, shard: int) -> PlannedShard:
    first = shard * part.manifest.shard_rows
    index = part.index(split)
    members = part.shard_members(split, shard)
    entries = index[members]
    arrays = part.rows(split, layout.PLANNED, first, part.shard_length(split, shard))

    has_teacher = torch.zeros_like(arrays["loss_mask"])
    owned = []
    for member, entry in zip(members, entries, strict=True):
        offsets = lookup.document_rows(index, member) - first
        loss_mask = arrays["loss_mask"][offsets]
        if entry["borrowed"]:  # shared tokens are stored with their parent's mask
            loss_mask = lookup.mask_of(part.answers_of(split, member), len(offsets))
        has_teacher[offsets[:-1][loss_mask[1:].numpy()]] = True
        owned.append(OwnTokens.from_offsets(offsets, int(entry["borrowed"])))
    names = [part.manifest.name_of(entry) for entry in entries]
    return PlannedShard(arrays["tokens"], has_teacher, make_trees(owned), entries["start"] - first, names)


class BatchOutput(NamedTuple):
    """One batch's share of one of a shard's arrays."""

    array: str
    offsets: Tensor  # [tokens], where they go in the array
    values: Tensor  # [tokens, ...], on any device


class Collector:
    """Gathers one shard's arrays on the host. A thread puts each batch in place while the next is computed."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._arrays: dict[str, Tensor] = {}
        self._thread = ThreadPoolExecutor(1)
        self._placing: Future[None] | None = None

    def add(self, batch: list[BatchOutput]) -> None:
        """Take a batch that may still be running. This waits only for the one before, to keep the device busy."""
        batch = [output._replace(values=output.values.contiguous()) for output in batch]
        gpus = {output.values.device for output in batch if output.values.is_cuda}
        # The events mark the end of this batch's kernels. A thread sleeps on a blocking event, and does not spin.
        computed = [torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(blocking=True)) for gpu in gpus]
        if self._placing:
            self._placing.result()
        self._placing = self._thread.submit(self._place, batch, computed)

    def arrays(self) -> dict[str, Tensor]:
        """Wait for the last batch, and return the arrays. Tokens that no batch had are zero."""
        if self._placing:
            self._placing.result()
        self._thread.shutdown()
        return self._arrays

    def _place(self, batch: list[BatchOutput], computed: list[torch.cuda.Event]) -> None:
        for event in computed:
            event.synchronize()
        for name, offsets, values in batch:
            if name not in self._arrays:
                self._arrays[name] = torch.zeros(self._length, *values.shape[1:], dtype=values.dtype)
            self._arrays[name].index_copy_(0, offsets, _on_host(values))


def _on_host(values: Tensor) -> Tensor:
    """Copy to the host. From a GPU this uses its own stream and pinned memory, so the next batch runs meanwhile."""
    if not values.is_cuda:
        return values.cpu()
    stream = torch.cuda.Stream(values.device)
    with torch.cuda.device(values.device), torch.cuda.stream(stream):  # a new thread's own device is GPU 0
        copy = values.to("cpu", non_blocking=True)
    stream.synchronize()
    return copy


class ComputedShard(NamedTuple):
    """A shard whose batches are all queued on the device. Its collector waits for their results."""

    planned: PlannedShard
    collector: Collector


class ShardMaker:
    """Makes shards with one copy of the target, and calls `advance` with the number of tokens after each batch."""

    def __init__(self, target: Runner, part: Part, batch_tokens: int | None, advance: Callable[[int], object]) -> None:
        self._target = target
        self._part = part
        self._batch_tokens = batch_tokens or default_batch_tokens(target.device.type)
        self._advance = advance
        self._teacher = TopKTeacher(target.head, part.manifest.top_k, is_compiled=target.is_compiled)
        self._compiled_encoders: dict[str, Callable[[Tensor], list[Tensor]]] = {}  # by split

    def fill(self, shards: Iterable[layout.Shard]) -> None:
        """Compute and commit these shards. Each is compressed and written while the next is computed."""
        with in_background(1) as submit:
            for shard in shards:
                submit(self._write, shard, self.compute(*shard))

    def compute(self, split: str, shard: int) -> ComputedShard:
        """Queue all of a shard's batches on the device. If memory runs out, try again with smaller batches."""
        planned = read_planned_shard(self._part, split, shard)
        collector = Collector(len(planned.tokens))
        while not self._queue_batches(planned, split, collector):
            pass
        return ComputedShard(planned, collector)

    def _queue_batches(self, planned: PlannedShard, split: str, collector: Collector) -> bool:
        """Return False if memory ran out. The shard must then restart, since a batch may need the last one's cache."""
        for batch in make_batches(planned.trees, self._target, self._batch_tokens):
            try:
                collector.add(list(self._batch_arrays(planned, batch, split)))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._halve_batch_tokens(planned, batch)
                return False
            self._advance(len(batch.stored_rows))
        return True

    def _halve_batch_tokens(self, planned: PlannedShard, failed: Batch) -> None:
        """Limit all later batches to half of the one that ran out of memory."""
        lengths = [len(offsets) for offsets in failed.rows]
        failed_tokens = sum(lengths) if self._target.is_packed else len(lengths) * max(lengths)
        can_be_cut = self._target.has_prefix_cache and failed_tokens > MIN_BATCH_TOKENS
        has_several_documents = len(lengths) > 1 and failed.lineage is None
        if not can_be_cut and not has_several_documents:
            raise DFlashError(
                f"{planned.name_of(failed.rows[-1][-1])} alone runs the device out of memory; "
                "raise --gpus-per-worker, or extract a new store with a lower --max-length"
            ) from None
        self._batch_tokens = failed_tokens // 2
        note(f"out of memory; retrying with --batch-tokens {self._batch_tokens}")

    @torch.inference_mode()
    def _batch_arrays(self, planned: PlannedShard, batch: Batch, split: str) -> Iterator[BatchOutput]:
        """Run one batch, and yield its share of each of the shard's arrays. They are still on the device."""
        manifest = self._part.manifest
        multiple = max(1, self._batch_tokens // _PADDED_LENGTHS)
        states = self._target.forward([planned.tokens[offsets] for offsets in batch.rows], multiple, batch.lineage)
        if batch.wanted is not None:
            states = states.only(torch.from_numpy(batch.wanted))
        offsets = batch.stored_rows
        yield BatchOutput(_IS_FINITE, offsets, states.is_finite())

        encoded = self._encode(states.hidden, split)
        for name, values in zip(manifest.state_arrays(split, manifest.layers), encoded, strict=True):
            yield BatchOutput(name, offsets, values)

        # Only tokens that predict a supervised token have a teacher. The rest stay zero, and compress away.
        # They are picked on the host, because picking by a mask on the device would wait for it.
        picked = planned.has_teacher[offsets].nonzero()[:, 0]
        final = states.final[picked.to(states.final.device, non_blocking=True)]
        if manifest.top_k:
            ids, logprobs = self._teacher(final)
            yield BatchOutput("teacher_ids", offsets[picked], ids)
            yield BatchOutput("teacher_logprobs", offsets[picked], logprobs)
        if manifest.final_hidden:
            yield BatchOutput("final_hidden", offsets[picked], final.bfloat16())

    def _encode(self, hidden: Tensor, split: str) -> list[Tensor]:
        codec = self._part.codec(split, self._part.manifest.layers)
        # The exact codec has nothing to fuse, and a search of codebooks is a loop of matmuls.
        if not self._target.is_compiled or not isinstance(codec, codecs.Rotated):
            return codec.encode(hidden)
        if split not in self._compiled_encoders:
            codec.prepare(hidden.device)  # moving its tables within the compiled call would cost a second compilation
            self._compiled_encoders[split] = compiled(codec.encode, dynamic_dim=0)
        # The codec begins by rounding to bfloat16, but the compiler would skip that step.
        return self._compiled_encoders[split](hidden.bfloat16())

    def _write(self, place: layout.Shard, computed: ComputedShard) -> None:
        split, shard = place
        manifest = self._part.manifest
        arrays = computed.collector.arrays()
        is_finite = arrays.pop(_IS_FINITE)
        require_finite(is_finite, computed.planned.name_of(int(is_finite.int().argmin())))

        def compressed(name: str) -> File:
            return shard_file(manifest, split, name, shard, layout.to_stored(arrays[name]))

        files = in_threads(compressed, list(arrays))  # one thread would compress bfloat16 slower than a GPU makes it
        write_shard(self._part.location, manifest.id, place, files)
