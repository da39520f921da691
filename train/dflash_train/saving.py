"""A trainer's state into a checkpoint and back, for any number of processes on either side.

The weights are always one file, which `eval` and `export` read. Under FSDP each process writes its own
part of the optimiser's state, through torch's distributed checkpoints, if all of them see the folder.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError, reason
from dflash_train import checkpoints
from dflash_train.checkpoints import MODEL, OPTIMIZER, SHARDED_OPTIMIZER
from dflash_train.group import Group, whole
from dflash_train.step import Trainer


def save(trainer: Trainer, run: Path, step: int, facts: dict[str, Any]) -> None:
    group, state = trainer.group, trainer.optimizer.tensors()
    folder = group.by_leader(lambda: checkpoints.begin(run).absolute())
    files = {MODEL: trainer.weights()}
    if trainer.is_sharded and group.total(torch.tensor(int(folder.is_dir()))) == group.size:
        _save_sharded(state, folder / SHARDED_OPTIMIZER)
    else:
        gathered = ((name, whole(each)) for name, each in state.items())
        files[OPTIMIZER] = {name: each.cpu() for name, each in gathered if group.leads}

    def write() -> None:
        for name, tensors in files.items():
            checkpoints.write_tensors(folder / name, tensors)
        checkpoints.commit(run, step, facts, trainer.settings.keep_checkpoints)

    group.by_leader(write)


def restore(trainer: Trainer, run: Path, step: int) -> None:
    """The leader reads, and hands out one tensor at a time."""
    folder, group = checkpoints.folder_of(run, step), trainer.group

    def read_state() -> dict[str, Tensor]:
        sharded = folder / SHARDED_OPTIMIZER
        return _load_sharded(sharded) if sharded.is_dir() else checkpoints.read_tensors(folder / OPTIMIZER)

    for read, put in (
        (lambda: checkpoints.read_tensors(folder / MODEL), trainer.set_weight),
        (read_state, trainer.optimizer.restore),
    ):
        tensors: dict[str, Tensor] = {}
        for name, (shape, dtype) in _listed(read, tensors, group).items():
            own = tensors.pop(name) if group.leads else torch.empty(shape, dtype=dtype)
            put(name, group.broadcast(own.to(trainer.device, copy=True)))


def _listed(read: Any, tensors: dict[str, Tensor], group: Group) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """Fills the leader's `tensors`."""

    def describe() -> dict[str, tuple[torch.Size, torch.dtype]]:
        tensors.update(read())
        return {name: (each.shape, each.dtype) for name, each in tensors.items()}

    return group.by_leader(describe)


def _save_sharded(state: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        # The default storage would pickle its index.
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    except dcp.CheckpointException as error:
        cause = reason(next(iter(error.failures.values()))[0])
        raise DFlashError(f"{folder} cannot be written ({cause}); free some space and repeat the command") from None


def _load_sharded(folder: Path) -> dict[str, Tensor]:
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    listed: dict[str, Any] = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in listed.items()}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state
