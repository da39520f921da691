"""Computes shards: the target runs on a shard's documents in batches, and the encoded states are committed.

Three threads overlap, so that the device never waits:

1. The calling thread queues each batch's forward pass, codec and teacher on the device.
2. A `Collector` copies the previous batch's results into the shard's arrays on the host.
3. A writing thread compresses and commits the previous shard.

If there are images, further threads decode and process those of the next batches.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_extract.engines.batching import MIN_BATCH_TOKENS, Batch, OwnTokens, make_batches, make_trees
from dflash_extract.engines.runner import Runner, compiled, default_batch_tokens, require_finite
from dflash_extract.images.keys import stored_tokens
from dflash_extract.images.pending import read_pending
from dflash_extract.write.arrays import shard_file
from dflash_extract.write.writer import in_background, write_shard
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import codecs, layout, lookup
from dflash_shared.store.layout import to_stored
from dflash_shared.store.part import Part
from dflash_shared.target_head import LMHead, top_k
from dflash_shared.terminal import note

_PADDED_LENGTHS = 64  # a packed sequence is padded to one of this many lengths, and most to the longest
_LOADED_AHEAD = 2  # batches whose images are decoded and processed while another runs
_IS_FINITE = "is_finite"  # it is collected like an array, so that checking it does not wait for the device

# One batch's share of each of a shard's arrays: offsets `[tokens]`, and the values `[tokens, ...]` that go there.
BatchArrays = dict[str, tuple[Tensor, Tensor]]


class PlannedShard:
    """A shard's input, as the store has it. An *offset* is the index of a stored token in its shard."""

    def __init__(self, part: Part, split: str, shard: int) -> None:
        first = shard * part.manifest.shard_rows
        index = part.index(split)
        members = part.shard_members(split, shard)
        arrays = part.read_range(split, layout.PLANNED, first, part.shard_length(split, shard))
        self.tokens = arrays["tokens"].clone()  # keyed below
        self.starts = index["start"][members] - first  # each document's first offset of its own, in rising order
        self._names = [part.manifest.name_of(entry) for entry in index[members]]

        self.has_teacher = torch.zeros_like(arrays["loss_mask"])  # whether some document supervises the next token
        owned = []
        for member, shared in zip(members, index["borrowed"][members].tolist(), strict=True):
            offsets = lookup.token_positions(index, member) - first
            loss_mask = arrays["loss_mask"][offsets]
            if shared:  # shared tokens are stored with their parent's mask
                loss_mask = lookup.mask_of(part.answers_of(split, member), len(offsets))
            self.has_teacher[offsets[:-1][loss_mask[1:].numpy()]] = True
            if part.manifest.has_images:
                ids = arrays["tokens"][offsets].numpy()
                self.tokens[offsets] = torch.from_numpy(stored_tokens(part, split, member, ids))
            owned.append(OwnTokens.from_offsets(offsets, shared))
        self.trees = make_trees(owned)  # prefix trees, in which a shared prefix is computed once

    def name_of(self, offset: int) -> str:
        """Return the file and line of the document that stores this token."""
        return self._names[int(np.searchsorted(self.starts, offset, side="right")) - 1]


class Collector:
    """Gathers one shard's arrays on the host. A thread puts each batch in place while the next is computed."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._arrays: dict[str, Tensor] = {}
        self._thread = ThreadPoolExecutor(1)
        self._placing: Future[None] | None = None

    def add(self, batch: BatchArrays) -> None:
        """Take a batch that may still be running. This waits only for the one before, to keep the device busy."""
        batch = {name: (offsets, values.contiguous()) for name, (offsets, values) in batch.items()}
        gpus = {values.device for _, values in batch.values() if values.is_cuda}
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

    def _place(self, batch: BatchArrays, computed: list[torch.cuda.Event]) -> None:
        for event in computed:
            event.synchronize()
        for name, (offsets, values) in batch.items():
            if name not in self._arrays:
                self._arrays[name] = torch.zeros(self._length, *values.shape[1:], dtype=values.dtype)
            if values.is_cuda:  # the copy has its own stream and pinned memory, so that the next batch runs meanwhile
                stream = torch.cuda.Stream(values.device)
                with torch.cuda.device(values.device), torch.cuda.stream(stream):  # a new thread's own device is GPU 0
                    values = values.to("cpu", non_blocking=True)
                stream.synchronize()
            self._arrays[name].index_copy_(0, offsets, values.cpu())


_Begun = tuple[PlannedShard, Iterator[Batch], int]  # a shard, its batches, and the multiple that they are padded to


def _ahead(items: Iterator[Any], count: int) -> Iterator[Any]:
    """Yield the items, but take each `count` places before it is needed. The first few are taken at once."""
    taken = deque(islice(items, count))

    def yielding() -> Iterator[Any]:
        for item in items:
            taken.append(item)
            yield taken.popleft()
        while taken:
            yield taken.popleft()

    return yielding()


class ShardMaker:
    """Makes shards with one copy of the target, and calls `advance` with the number of tokens after each batch."""

    def __init__(self, target: Runner, part: Part, batch_tokens: int | None, advance: Callable[[int], object]) -> None:
        self._target = target
        self._part = part
        self._batch_tokens = batch_tokens or default_batch_tokens(target.device.type)
        self._advance = advance
        self._teacher: Callable[..., Any] = partial(top_k_teacher, lm_head=target.lm_head, k=part.manifest.top_k)
        if target.is_compiled:
            self._teacher = compiled(self._teacher, dynamic_dim=0)
        self._encoders: dict[str, Callable[[Tensor], list[Tensor]]] = {}  # the compiled ones, by split
        self._loaders = ThreadPoolExecutor(_LOADED_AHEAD)

    def fill(self, shards: Iterable[layout.Shard]) -> None:
        """Compute and commit these shards. Each is compressed and written while the next is computed."""
        begun = ((shard, self._begin(*shard)) for shard in shards)
        with in_background(1) as submit:
            # The next shard is taken early, so that its first images are ready when this one ends.
            for (split, shard), work in _ahead(begun, 1 if self._part.manifest.has_images else 0):
                submit(self._write, (split, shard), *self.compute(split, shard, work))

    def _begin(self, split: str, shard: int) -> _Begun:
        planned = PlannedShard(self._part, split, shard)
        batches = make_batches(planned.trees, self._target, self._batch_tokens, planned.tokens)
        multiple = max(1, self._batch_tokens // _PADDED_LENGTHS)
        if not self._part.manifest.has_images:
            return planned, batches, multiple
        read = partial(read_pending, self._part.location)
        loads = (
            self._loaders.submit(each.with_images, self._target, planned.tokens, read, multiple) for each in batches
        )
        return planned, (load.result() for load in _ahead(loads, _LOADED_AHEAD)), multiple

    def compute(self, split: str, shard: int, begun: _Begun | None = None) -> tuple[PlannedShard, Collector]:
        """Queue all of a shard's batches on the device. The collector waits for their results."""
        planned, batches, multiple = begun or self._begin(split, shard)
        collector = Collector(len(planned.tokens))
        while batch := next(batches, None):
            try:
                collector.add(self._batch_arrays(planned, batch, split, multiple))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                lengths = [len(offsets) for offsets in batch.offsets]
                failed_tokens = sum(lengths) if self._target.is_packed else len(lengths) * max(lengths)
                can_be_cut = self._target.has_prefix_cache and failed_tokens > MIN_BATCH_TOKENS and not batch.images
                has_several_documents = len(lengths) > 1 and batch.cache is None
                if not can_be_cut and not has_several_documents:
                    raise DFlashError(
                        f"{planned.name_of(batch.offsets[-1][-1])} alone runs the device out of memory; "
                        "raise --gpus-per-worker, or extract a new store with a lower --max-length"
                    ) from None
                # All later batches are halved. The shard restarts, since a batch may need the cache of the one before.
                self._batch_tokens = failed_tokens // 2
                note(f"out of memory; retrying with --batch-tokens {self._batch_tokens}")
                _, batches, multiple = self._begin(split, shard)
            else:
                self._advance(len(batch.stored_offsets))
        return planned, collector

    @torch.inference_mode()
    def _batch_arrays(self, planned: PlannedShard, batch: Batch, split: str, multiple: int) -> BatchArrays:
        """Run one batch, and return its share of each of the shard's arrays. They are still on the device."""
        manifest = self._part.manifest
        states = batch.run(self._target, planned.tokens, multiple)
        offsets = batch.stored_offsets
        arrays = {_IS_FINITE: (offsets, states.is_finite())}

        # The exact codec has nothing to fuse, and a search of codebooks is a loop of matmuls.
        codec = self._part.codec(split, manifest.layers)
        if self._target.is_compiled and isinstance(codec, codecs.Rotated):
            if split not in self._encoders:
                codec.prepare(states.hidden.device)  # moving its tables in the compiled call would compile it twice
                self._encoders[split] = compiled(codec.encode, dynamic_dim=0)
            encoded = self._encoders[split](states.hidden.bfloat16())  # the compiler would skip the codec's rounding
        else:
            encoded = codec.encode(states.hidden)
        for name, values in zip(manifest.state_arrays(split, manifest.layers), encoded, strict=True):
            arrays[name] = (offsets, values)

        # Only tokens that predict a supervised token have a teacher. The rest stay zero, and compress away.
        # They are picked on the host, because picking by a mask on the device would wait for it.
        picked = planned.has_teacher[offsets].nonzero()[:, 0]
        final = states.final[picked.to(states.final.device, non_blocking=True)]
        if manifest.top_k:
            chunks = final.split(self._target.lm_head.chunk_tokens)  # since all the logits would take gigabytes
            ids, logprobs = map(torch.cat, zip(*map(self._teacher, chunks), strict=True))
            arrays["teacher_ids"] = (offsets[picked], ids)
            arrays["teacher_logprobs"] = (offsets[picked], logprobs)
        if manifest.final_hidden:
            arrays["final_hidden"] = (offsets[picked], final.bfloat16())
        return arrays

    def _write(self, place: layout.Shard, planned: PlannedShard, collector: Collector) -> None:
        split, shard = place
        manifest = self._part.manifest
        arrays = collector.arrays()
        is_finite = arrays.pop(_IS_FINITE)
        require_finite(is_finite, planned.name_of(int(is_finite.int().argmin())))
        # One thread would compress bfloat16 slower than a GPU makes it.
        files = in_threads(lambda name: shard_file(manifest, split, name, shard, to_stored(arrays[name])), arrays)
        write_shard(self._part.location, manifest.id, place, files)


def top_k_teacher(final: Tensor, lm_head: LMHead, k: int) -> tuple[Tensor, Tensor]:
    """The target's next-token distribution, cut to its top k tokens and the mass of the rest (the tail).

    final: [tokens, hidden]. Returns ids `[tokens, k]` and logprobs `[tokens, k + 1]`, with the tail last.
    """
    logits = lm_head(final)  # [tokens, vocabulary]
    top_logits, ids = top_k(logits, k)
    # The tail is summed directly, which stays accurate where 1 - sum(top) would round to nothing. Its terms are
    # taken relative to the k-th logit, so that none of them is above 1.
    kth_logit = top_logits[:, -1:]
    if torch.compiler.is_compiling():
        # A scatter would make the compiler store all the logits in float32, so the tail is picked by value.
        # A logit of the tail that ties with the k-th adds exp(0) = 1.
        below = torch.where(logits < kth_logit, (logits - kth_logit).exp(), 0.0).sum(1, keepdim=True)
        ties = (logits >= kth_logit).sum(1, keepdim=True) - k
        tail_sum = (below + ties).clamp(min=0)
    else:
        tail_sum = logits.sub_(kth_logit).exp_().scatter_(1, ids, 0.0).sum(1, keepdim=True)
    tail_logit = tail_sum.log() + kth_logit
    logprobs = torch.cat([top_logits, tail_logit], 1).log_softmax(1)
    return ids.int(), logprobs.clamp(min=-6e4).half()  # which is finite in float16, so that no reader meets 0 * inf
