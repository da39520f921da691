"""Making shards: a shard's documents go through the target in batches, and its arrays are encoded and committed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_extract.store.arrays import File, shard_file
from dflash_extract.store.threads import in_background
from dflash_extract.store.writer import write_shard
from dflash_extract.target.batching import default_batch_tokens
from dflash_extract.target.compiling import compiled
from dflash_extract.target.runner import Runner
from dflash_extract.target.states import require_finite
from dflash_extract.target.teacher import TopKTeacher
from dflash_extract.target.trees import SHORTEST_CUT, Batch, make_batches
from dflash_extract.workers.claims import Claim, ClaimLost
from dflash_extract.workers.collecting import Collector, Rows
from dflash_extract.workers.planned_shard import PlannedShard, read_planned_shard
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError
from dflash_shared.storage.threads import in_threads
from dflash_shared.store import codecs, layout
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_ROW_LENGTHS = 64  # a packed row is padded to one of this many lengths, and most rows to the longest
_IS_FINITE = "is_finite"  # it is collected like an array, so that checking it does not wait for the device


@dataclass(frozen=True)
class ComputedShard:
    """A shard whose batches are all queued on the device. Its collector waits for their results."""

    planned: PlannedShard
    collector: Collector


class ShardMaker:
    """Makes shards with one copy of the target, and calls `advance` with the number of tokens after each batch.

    The calling thread only queues work on the device. Other threads wait for the results and write them. Each read
    and write of the store is within a block of `using_store`.
    """

    def __init__(
        self,
        target: Runner,
        part: Part,
        batch_tokens: int | None,
        advance: Callable[[int], object],
        using_store: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._target = target
        self._part = part
        self._batch_tokens = batch_tokens or default_batch_tokens(target.device.type)
        self._advance = advance
        self._using_store = using_store
        self._teacher = TopKTeacher(target.head, part.manifest.top_k, is_compiled=target.is_compiled)
        self._compiled_encoders: dict[str, Callable[[Tensor], list[Tensor]]] = {}  # by split

    def fill(self, claims: Iterable[Claim]) -> None:
        """Compute and commit the claimed shards. Each is compressed and written while the next is computed."""
        with in_background(1) as submit:
            for claim in claims:
                submit(self._write, claim, self.compute(*claim.shard))

    def compute(self, split: str, shard: int) -> ComputedShard:
        """Queue all of a shard's batches on the device. If memory runs out, go on with smaller batches."""
        with self._using_store():
            planned = read_planned_shard(self._part, split, shard)
            self._part.codec(split, self._part.manifest.layers)  # its tables are read on first use
        collector = Collector(len(planned.tokens))
        while not self._queue_batches(planned, split, collector):
            pass
        return ComputedShard(planned, collector)

    def _queue_batches(self, planned: PlannedShard, split: str, collector: Collector) -> bool:
        """Return False if memory ran out. The shard must then start again, since a batch may go on from the last."""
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
        lengths = [len(rows) for rows in failed.rows]
        failed_tokens = sum(lengths) if self._target.is_packed else len(lengths) * max(lengths)
        can_be_cut = self._target.takes_pieces and failed_tokens > SHORTEST_CUT
        has_several_documents = len(lengths) > 1 and failed.lineage is None
        if not can_be_cut and not has_several_documents:
            raise DFlashError(
                f"{planned.name_of(failed.rows[-1][-1])} alone runs the device out of memory; "
                "raise --gpus-per-worker, or extract a new store with a lower --max-length"
            ) from None
        self._batch_tokens = failed_tokens // 2
        note(f"out of memory; going on with --batch-tokens {self._batch_tokens}")

    @torch.inference_mode()
    def _batch_arrays(self, planned: PlannedShard, batch: Batch, split: str) -> Iterator[Rows]:
        """Run one batch, and yield its rows of each of the shard's arrays. They are still on the device."""
        manifest = self._part.manifest
        multiple = max(1, self._batch_tokens // _ROW_LENGTHS)
        states = self._target.forward([planned.tokens[rows] for rows in batch.rows], multiple, batch.lineage)
        if batch.wanted is not None:
            states = states.only(torch.from_numpy(batch.wanted))
        places = batch.stored_rows
        yield Rows(_IS_FINITE, places, states.is_finite())

        encoded = self._encode(states.hidden, split)
        for name, values in zip(manifest.state_arrays(split, manifest.layers), encoded, strict=True):
            yield Rows(name, places, values)

        # Only rows that predict a supervised token have a teacher. The rest stay zero, and compress away.
        # They are picked on the host, because picking by a mask on the device would wait for it.
        taught = planned.is_taught[places].nonzero()[:, 0]
        final = states.final[taught.to(states.final.device, non_blocking=True)]
        if manifest.top_k:
            ids, logprobs = self._teacher(final)
            yield Rows("teacher_ids", places[taught], ids)
            yield Rows("teacher_logprobs", places[taught], logprobs)
        if manifest.final_hidden:
            yield Rows("final_hidden", places[taught], final.bfloat16())

    def _encode(self, hidden: Tensor, split: str) -> list[Tensor]:
        codec = self._part.codec(split, self._part.manifest.layers)
        # The exact codec has nothing to fuse, and a search of codebooks is a loop of matrix products.
        if not self._target.is_compiled or not isinstance(codec, codecs.Rotated):
            return codec.encode(hidden)
        if split not in self._compiled_encoders:
            codec.prepare(hidden.device)  # moving its tables within the compiled call would cost a second compilation
            self._compiled_encoders[split] = compiled(codec.encode, dynamic_dim=0)
        # The codec begins by rounding to bfloat16, but the compiler would skip that step.
        return self._compiled_encoders[split](hidden.bfloat16())

    def _write(self, claim: Claim, computed: ComputedShard) -> None:
        """Commit a shard, unless it has passed to another worker. That one's bytes may differ, and must stay."""
        split, shard = claim.shard
        manifest = self._part.manifest
        arrays = computed.collector.arrays()
        is_finite = arrays.pop(_IS_FINITE)
        require_finite(is_finite, computed.planned.name_of(int(is_finite.int().argmin())))

        def compressed(name: str) -> File:
            return shard_file(manifest, split, name, shard, layout.to_stored(arrays[name]))

        files = in_threads(compressed, list(arrays))  # one thread would compress bfloat16 slower than a GPU makes it
        with suppress(ClaimLost), self._using_store():
            write_shard(self._part.location, manifest.id, claim.shard, files, require_owner=claim.require)
            claim.fulfil()
