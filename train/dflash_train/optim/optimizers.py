"""One object for the trainer to step: AdamW alone, or Muon for the matrices and AdamW for the other weights."""

from typing import Any

import torch
from torch import Tensor

from dflash_train.drafter.model import Drafter
from dflash_train.optim.muon import Muon
from dflash_train.runtime.ranks import Ranks, placed_like
from dflash_train.settings import ResolvedSettings


def matrix_names(model: Drafter) -> list[str]:
    """Name the weights that map states to states. Muon suits those, and not tables with a row for each token."""
    names = []
    for name, parameter in model.named_parameters():
        is_in_network = name.partition(".")[0] in ("fc", "layers", *model.kind.networks)
        if is_in_network and parameter.ndim == 2 and name.endswith("weight"):
            names.append(name)
    return names


class Optimizer:
    """Trains all of a model's weights. Only the matrices decay."""

    def __init__(
        self, model: Drafter, settings: ResolvedSettings, ranks: Ranks, dtype: torch.dtype, *, compiled: bool
    ) -> None:
        self._parameters = dict(model.named_parameters())
        names_of_matrices = matrix_names(model)
        matrices = [self._parameters[name] for name in names_of_matrices]
        others = [parameter for name, parameter in self._parameters.items() if name not in names_of_matrices]

        self._optimizers: list[Any] = []
        adamw_groups: list[dict[str, Any]] = [{"params": others, "weight_decay": 0.0}]
        if settings.optimizer == "muon":
            self._optimizers.append(Muon(matrices, settings, ranks, dtype, compiled=compiled))
        else:
            adamw_groups.append({"params": matrices, "weight_decay": settings.weight_decay})
        self._optimizers.append(torch.optim.AdamW(adamw_groups, betas=settings.betas, fused=True))

        # The state is kept by parameter, and no parameter has two optimisers, so they can share one table.
        self._state = self._optimizers[0].state = self._optimizers[-1].state

    def step(self, lr: float, gradient_scale: float) -> None:
        """Step at this learning rate, as if the gradients had been multiplied by `gradient_scale`.

        To multiply them would take a pass over memory. Both optimisers can instead divide by their `grad_scale` as
        they read the gradients.
        """
        any_parameter = next(iter(self._parameters.values()))
        divisor = torch.full((), 1 / gradient_scale, device=any_parameter.device)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.grad_scale = divisor
            optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        """Return all the state that a checkpoint needs, under keys such as `fc.weight/exp_avg`."""
        return {
            f"{name}/{state_name}": tensor
            for name, parameter in self._parameters.items()
            for state_name, tensor in self._state.get(parameter, {}).items()  # there is none before the first step
        }

    def restore(self, key: str, value: Tensor) -> None:
        """Put back one entry of `tensors`. The value is the full tensor, and this rank keeps its shard."""
        name, state_name = key.split("/")
        parameter = self._parameters[name]
        if value.ndim:  # AdamW's count of steps is a scalar, which is not sharded
            value = placed_like(value, parameter)
        self._state[parameter][state_name] = value
