"""One worker's job: shard after shard, documents in and committed arrays out."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_extract.plan.plan import default_batch_tokens, packed_batches, padded_batches
from dflash_extract.store.arrays import File, shard_file
from dflash_extract.store.damage import in_threads
from dflash_extract.store.writer import in_background, write_shard
from dflash_extract.target.compiling import compiled
from dflash_extract.target.forward import Target, require_finite
from dflash_extract.target.teacher import TopKTeacher
from dflash_extract.workers.collecting import Collector, Rows
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError
from dflash_shared.store import codecs, layout
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_ROW_LENGTHS = 64  # a packed row is padded to one of this many lengths, and most to the longest
_IS_FINITE = "is_finite"  # collected like an array, so that checking it makes no device wait


@dataclass(frozen=True)
class PlannedDocument:
    name: str  # its file and line
    offset: int  # in its shard
    tokens: Tensor
    loss_mask: Tensor


@dataclass(frozen=True)
class ComputedShard:
    documents: list[PlannedDocument]
    collector: Collector


class ShardMaker:
    """Its own thread only queues work on the device. Other threads wait for the results, and write them."""

    def __init__(self, target: Target, part: Part, batch_tokens: int | None, advance: Callable[[int], object]) -> None:
        self._target = target
        self._part = part
        self._batch_tokens = batch_tokens or default_batch_tokens(target.device.type)
        self._advance = advance
        self._teacher = TopKTeacher(target.head, part.manifest.top_k, is_compiled=target.is_compiled)
        self._compiled_encoders: dict[str, Callable[[Tensor], list[Tensor]]] = {}

    def fill(self, shards: Sequence[layout.Shard]) -> None:
        """Each shard is compressed and written while the next is computed."""
        with in_background(1) as submit:
            for split, shard in shards:
                submit(self._write, split, shard, self.compute(split, shard))

    def compute(self, split: str, shard: int) -> ComputedShard:
        """Returns once the last batch is queued on the device."""
        todo = self._planned(split, shard)
        collector = Collector(sum(len(each.tokens) for each in todo))
        queue = self._batched(todo)
        while queue:
            try:
                collector.add(list(self._batch_arrays(queue[0], split)))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(queue[0])
                queue = self._batched([each for members in queue for each in members])
                continue
            self._advance(sum(len(each.tokens) for each in queue.popleft()))
        return ComputedShard(todo, collector)

    def _batched(self, todo: list[PlannedDocument]) -> deque[list[PlannedDocument]]:
        lengths = [len(each.tokens) for each in todo]
        if self._target.is_packed:
            groups = packed_batches(lengths, self._batch_tokens)
        else:
            groups = list(padded_batches(lengths, self._batch_tokens, self._target.rope_switch))
        return deque([todo[index] for index in group] for group in groups)

    def _halve(self, members: list[PlannedDocument]) -> None:
        lengths = [len(each.tokens) for each in members]
        if len(members) == 1:
            raise DFlashError(
                f"{members[0].name} ({lengths[0]:,} tokens) alone runs the device out of memory; "
                "raise --gpus-per-worker, or extract a new store with a lower --max-length"
            ) from None
        tried = sum(lengths) if self._target.is_packed else len(members) * max(lengths)
        self._batch_tokens = tried // 2
        note(f"out of memory; going on with --batch-tokens {self._batch_tokens}")

    def _planned(self, split: str, shard: int) -> list[PlannedDocument]:
        manifest, entries = self._part.manifest, self._part.shard_index(split, shard)
        first, lengths = shard * manifest.shard_rows, entries["length"].tolist()
        flat = self._part.rows(split, layout.PLANNED, first, sum(lengths))
        return [
            PlannedDocument(manifest.name_of(entry), int(entry["start"]) - first, *pair)
            for entry, *pair in zip(entries, *(flat[name].split(lengths) for name in layout.PLANNED), strict=True)
        ]

    @torch.inference_mode()
    def _batch_arrays(self, members: list[PlannedDocument], split: str) -> Iterator[Rows]:
        manifest = self._part.manifest
        multiple = max(1, self._batch_tokens // _ROW_LENGTHS)
        states = self._target.forward([each.tokens for each in members], multiple)
        rows = torch.cat([each.offset + torch.arange(len(each.tokens)) for each in members])
        yield Rows(_IS_FINITE, rows, states.is_finite())
        encoded = self._encode(states.hidden, split)
        for name, values in zip(manifest.state_arrays(split, manifest.layers), encoded, strict=True):
            yield Rows(name, rows, values)
        # Only rows that predict a supervised token have a teacher. The rest stay zero, and compress away.
        is_taught = torch.cat([torch.cat([each.loss_mask[1:], torch.tensor([False])]) for each in members])
        taught = is_taught.nonzero()[:, 0]
        final = states.final[taught.to(states.final.device, non_blocking=True)]
        if manifest.top_k:
            ids, logprobs = self._teacher(final)
            yield Rows("teacher_ids", rows[taught], ids)
            yield Rows("teacher_logprobs", rows[taught], logprobs)
        if manifest.final_hidden:
            yield Rows("final_hidden", rows[taught], final.bfloat16())

    def _encode(self, hidden: Tensor, split: str) -> list[Tensor]:
        codec = self._part.codec(split, self._part.manifest.layers)
        # The exact codec has nothing to fuse, and the joint one's search is a loop of matrix products.
        if not self._target.is_compiled or not isinstance(codec, codecs.Rotated):
            return codec.encode(hidden)
        if split not in self._compiled_encoders:
            codec.encode(hidden[:1])  # moves its tables to the device, which would else cost a second compilation
            self._compiled_encoders[split] = compiled(codec.encode, varying=0)
        return self._compiled_encoders[split](hidden.bfloat16())  # the compiler would skip this rounding

    def _write(self, split: str, shard: int, computed: ComputedShard) -> None:
        manifest, arrays = self._part.manifest, computed.collector.arrays()
        is_finite = arrays.pop(_IS_FINITE)
        for each in computed.documents:
            require_finite(is_finite[each.offset : each.offset + len(each.tokens)], each.name)

        def encoded(name: str) -> File:
            return shard_file(manifest, split, name, shard, layout.to_stored(arrays[name]))

        files = in_threads(encoded, list(arrays))  # one thread would compress bfloat16 slower than a GPU makes it
        write_shard(self._part.location, manifest.id, (split, shard), files)
