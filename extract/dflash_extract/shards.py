"""One worker's job: shard after shard, documents in and committed arrays out."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_extract.arrays import shard_file
from dflash_extract.plan import batches
from dflash_extract.target import Target
from dflash_extract.teacher import top_k_teacher
from dflash_extract.writer import in_background, write_shard
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError
from dflash_shared.store import layout
from dflash_shared.store.part import Part
from dflash_shared.terminal import note


@dataclass(frozen=True)
class PlannedDocument:
    name: str  # its file and line
    offset: int  # in its shard
    tokens: Tensor
    loss_mask: Tensor


class ShardMaker:
    def __init__(self, target: Target, part: Part, batch_tokens: int | None, advance: Callable[[int], object]) -> None:
        self._target = target
        self._part = part
        self._batch_tokens = batch_tokens or (16384 if target.device.type == "cuda" else 2048)
        self._advance = advance

    def fill(self, shards: Sequence[layout.Shard]) -> None:
        """Each shard is compressed and written while the next is computed."""
        with in_background(1) as submit:
            for split, shard in shards:
                submit(self._write, split, shard, self.compute(split, shard))

    def compute(self, split: str, shard: int) -> dict[str, Tensor]:
        todo = self._planned(split, shard)
        total = sum(len(each.tokens) for each in todo)
        arrays: dict[str, Tensor] = {}

        def keep(results: list[tuple[str, Tensor, Tensor]]) -> None:
            for name, rows, values in results:
                if name not in arrays:
                    arrays[name] = torch.zeros(total, values.shape[1], dtype=values.dtype)
                arrays[name][rows] = values.cpu()

        queue = self._batched(todo)
        with in_background(1) as submit:  # a batch is put in its place while the next is computed
            while queue:
                try:
                    results = list(self._batch_arrays(queue[0], split))
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    self._halve(queue[0])
                    queue = self._batched([each for members in queue for each in members])
                    continue
                submit(keep, results)
                self._advance(sum(len(each.tokens) for each in queue.popleft()))
        return arrays

    def _batched(self, todo: list[PlannedDocument]) -> deque[list[PlannedDocument]]:
        groups = batches([len(each.tokens) for each in todo], self._batch_tokens, self._target.rope_switch)
        return deque([todo[index] for index in group] for group in groups)

    def _halve(self, members: list[PlannedDocument]) -> None:
        longest = len(members[0].tokens)
        if len(members) == 1:
            raise DFlashError(
                f"{members[0].name} ({longest:,} tokens) alone runs the device out of memory; "
                "raise --gpus-per-worker, or extract a new store with a lower --max-length"
            ) from None
        self._batch_tokens = len(members) * longest // 2
        note(f"out of memory; going on with --batch-tokens {self._batch_tokens}")

    def _planned(self, split: str, shard: int) -> list[PlannedDocument]:
        manifest, entries = self._part.manifest, self._part.shard_index(split, shard)
        first, lengths = shard * manifest.shard_rows, entries["length"].tolist()
        flat = self._part.rows(split, layout.PLANNED, first, sum(lengths))
        return [
            PlannedDocument(manifest.name_of(entry), int(entry["start"]) - first, *pair)
            for entry, *pair in zip(entries, *(flat[name].split(lengths) for name in layout.PLANNED), strict=True)
        ]

    def _batch_arrays(self, members: list[PlannedDocument], split: str) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each array's name, the rows of the shard to set, and their values."""
        manifest = self._part.manifest
        outputs = self._target.run([each.tokens for each in members], [each.name for each in members])
        rows = torch.cat([each.offset + torch.arange(len(each.tokens)) for each in members])
        encoded = self._part.codec(split, manifest.layers).encode(torch.cat([each.hidden for each in outputs]))
        for name, values in zip(manifest.state_arrays(split, manifest.layers), encoded, strict=True):
            yield name, rows, values.contiguous()  # here, where running out of memory is caught
        # Only rows that predict a supervised token have a teacher. The rest stay zero, and compress away.
        taught = torch.cat([torch.cat([each.loss_mask[1:], torch.tensor([False])]) for each in members])
        final = torch.cat([each.final for each in outputs])[taught]
        if manifest.top_k:
            ids, logprobs = top_k_teacher(final, self._target.head, manifest.top_k)
            yield "teacher_ids", rows[taught], ids
            yield "teacher_logprobs", rows[taught], logprobs
        if manifest.final_hidden:
            yield "final_hidden", rows[taught], final.bfloat16()

    def _write(self, split: str, shard: int, arrays: dict[str, Tensor]) -> None:
        manifest = self._part.manifest
        files = (shard_file(manifest, split, name, shard, layout.to_stored(rows)) for name, rows in arrays.items())
        write_shard(self._part.location, manifest.id, (split, shard), files)
