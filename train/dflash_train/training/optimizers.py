"""AdamW, or Muon for the matrices with AdamW for the rest, behind one object."""

from typing import Any

import torch
from torch import Tensor, nn

from dflash_train.runtime.ranks import Ranks, placed_like
from dflash_train.settings import ResolvedSettings
from dflash_train.training.muon import Muon


def matrix_names(model: nn.Module) -> list[str]:
    """Of the weights that map states to states. Muon suits those, and not tables with a row for each token."""
    return [name for name, each in model.named_parameters() if each.ndim == 2 and name.startswith(("fc.", "layers."))]


class Optimizer:
    def __init__(
        self, model: nn.Module, settings: ResolvedSettings, ranks: Ranks, dtype: torch.dtype, *, compiled: bool
    ) -> None:
        self._parameters = dict(model.named_parameters())
        names = matrix_names(model)
        matrices = [self._parameters[name] for name in names]
        others = [each for name, each in self._parameters.items() if name not in names]
        groups: list[dict[str, Any]] = [{"params": others, "weight_decay": 0.0}]
        self._parts: list[Any] = []
        if settings.optimizer == "muon":
            self._parts.append(Muon(matrices, settings.weight_decay, ranks, dtype, compiled=compiled))
        else:
            groups.append({"params": matrices, "weight_decay": settings.weight_decay})
        self._parts.append(torch.optim.AdamW(groups, betas=settings.betas, fused=True))
        self._owners = {each: part for part in self._parts for own in part.param_groups for each in own["params"]}

    def step(self, rate: float, gradient_scale: float) -> None:
        """Step as if the gradients had been multiplied by `gradient_scale`, which would take a pass over them."""
        device = next(iter(self._parameters.values())).device
        divisor = torch.full((), 1 / gradient_scale, device=device)
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = rate
            part.grad_scale = divisor
            part.step()

    def tensors(self) -> dict[str, Tensor]:
        """The whole state, as `weight name/what`. The rest follows from the settings and the step."""
        return {
            f"{name}/{what}": value
            for name, parameter in self._parameters.items()
            for what, value in self._owners[parameter].state.get(parameter, {}).items()
        }

    def restore(self, key: str, value: Tensor) -> None:
        name, what = key.split("/")
        parameter = self._parameters[name]
        self._owners[parameter].state[parameter][what] = placed_like(value, parameter) if value.ndim else value
