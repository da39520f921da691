"""Computing one shard: its documents in, its arrays out."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dflash_extract.plan import batches
from dflash_extract.target import States, Target
from dflash_extract.teacher import top_k_teacher
from dflash_extract.writer import PlannedDocument
from dflash_shared.errors import DFlashError
from dflash_shared.store.codecs import codec_by_id
from dflash_shared.store.layout import Manifest


def compute_shard(
    target: Target,
    documents: list[PlannedDocument],
    manifest: Manifest,
    split: str,
    batch_tokens: int,
    advance: Callable[[int], None],
) -> dict[str, Tensor]:
    lengths = [len(document.tokens) for document in documents]
    arrays: dict[str, Tensor] = {}
    for batch in batches(lengths, batch_tokens):
        members = [documents[index] for index in batch]
        outputs = target.run([document.tokens for document in members])
        for document, states in zip(members, outputs, strict=True):
            if not (states.hidden.isfinite().all() and states.final.isfinite().all()):
                raise DFlashError(
                    f"the target's states for {manifest.sources[0].file} line {document.line} are not finite; "
                    "extract a new store with --dtype bfloat16 or float32"
                )
        for name, rows, values in _batch_arrays(target, members, outputs, manifest, split):
            if name not in arrays:
                arrays[name] = torch.zeros(sum(lengths), values.shape[1], dtype=values.dtype)
            arrays[name][rows] = values.cpu()
        advance(sum(lengths[index] for index in batch))
    return arrays


def _batch_arrays(
    target: Target, members: list[PlannedDocument], outputs: list[States], manifest: Manifest, split: str
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each array's name, the rows of the shard to set, and their values."""
    rows = torch.cat([each.offset + torch.arange(len(each.tokens)) for each in members])
    encoded = codec_by_id(manifest.splits[split].codec).encode(torch.cat([each.hidden for each in outputs]))
    for position, layer in enumerate(manifest.layers):
        yield f"hidden/{layer}", rows, encoded[:, position]
    # Only rows that predict a supervised token have a teacher. The rest stay zero, and compress away.
    taught = torch.cat([torch.cat([each.loss_mask[1:], torch.tensor([False])]) for each in members])
    final = torch.cat([each.final for each in outputs])[taught]
    if manifest.top_k:
        ids, logprobs = top_k_teacher(final, target.head, manifest.top_k)
        yield "teacher_ids", rows[taught], ids
        yield "teacher_logprobs", rows[taught], logprobs
    if manifest.final_hidden:
        yield "final_hidden", rows[taught], final.bfloat16()
