"""What a resumed run gets back from its latest checkpoint, and why it needs no more than that.

These are restored:
- The drafter's weights and the optimiser's state (its moments, and AdamW's count of steps), by `restore_trainer`.
- The count of steps skipped in a row, from the checkpoint's record, by `restore_trainer` too.
- The number of the step, which is in the name of the checkpoint's folder (`opening.py`).
- The steps that no line of `metrics.jsonl` covers yet, from the checkpoint's record (`metrics.py`). Lines about later
  steps are dropped, since those steps are taken again.
- The line of metrics of a step that was to be validated. If the checkpoint has no scores yet, the resume begins with
  that validation (`validation.py`). The best is chosen from the scores beside each checkpoint (`formats/choosing.py`).

These are never saved, because they are functions of the settings, the seed and the step:
- The order of the documents, the anchors, the noise and the sample of the vocabulary. Each draw makes its generator
  anew (`data/streams.py`), so there is no random state, and no position of a data loader.
- The learning rate (`schedules.py`) and the level of the noise (`data/noise.py`).

That holds only for the same settings and documents. So a resume is refused if a setting that decides the result has
changed, and it leaves out what was appended to the store (`opening.py`). The number of ranks may change: a checkpoint
holds whole tensors, and each rank cuts out its own slice of each.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dflash_train.formats import checkpoints, choosing
from dflash_train.training.step import Trainer


def restore_trainer(trainer: Trainer, run: Path, step: int) -> None:
    """Load a checkpoint's weights and optimiser state. Every rank must call this, but only the leader reads files."""
    folder = checkpoints.folder_of(run, step)
    _broadcast(trainer, partial(checkpoints.read_tensors, folder / checkpoints.MODEL), into=trainer.set_weight)
    _broadcast(trainer, partial(checkpoints.read_optimizer, folder), into=trainer.optimizer.restore)
    trainer.skipped = trainer.ranks.by_leader(lambda: checkpoints.record_of(run, step).get(choosing.SKIPPED, 0))


def _broadcast(trainer: Trainer, read: Callable[[], dict[str, Tensor]], into: Callable[[str, Tensor], None]) -> None:
    """Read tensors on rank 0, and call `into` on every rank with one at a time, so that no device holds them all."""
    ranks = trainer.ranks
    tensors: dict[str, Tensor] = {}  # stays empty on the other ranks

    def load() -> dict[str, tuple[torch.Size, torch.dtype]]:
        tensors.update(read())
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    for name, (shape, dtype) in ranks.by_leader(load).items():
        on_host = tensors.pop(name) if ranks.is_leader else torch.empty(shape, dtype=dtype)
        into(name, ranks.broadcast(on_host.to(trainer.device, copy=True)))
