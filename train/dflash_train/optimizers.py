"""AdamW, or Muon for the matrices with AdamW for the norms, behind one object."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dflash_train.settings import ResolvedSettings


class Float32Products(TorchFunctionMode):
    """Computes bfloat16 matrix products in float32, and rounds the result back.

    torch's Muon orthogonalises in bfloat16, which most CPUs can only emulate, several times slower.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ in ("matmul", "__matmul__", "addmm") and args[0].dtype == torch.bfloat16:
            return func(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


class Optimizer:
    def __init__(self, model: nn.Module, settings: ResolvedSettings) -> None:
        self._parameters = dict(model.named_parameters())
        matrices = [each for each in self._parameters.values() if each.ndim == 2]
        norms = [each for each in self._parameters.values() if each.ndim != 2]
        self._on_cpu = norms[0].is_cpu
        groups: list[dict[str, Any]] = [{"params": norms, "weight_decay": 0.0}]
        self._parts: list[torch.optim.Optimizer] = []
        if settings.optimizer == "muon":
            # Updates as large as AdamW's, so that one rate serves both.
            muon = torch.optim.Muon(matrices, weight_decay=settings.weight_decay, adjust_lr_fn="match_rms_adamw")
            self._parts.append(muon)
        else:
            groups.append({"params": matrices, "weight_decay": settings.weight_decay})
        self._parts.append(torch.optim.AdamW(groups, betas=settings.betas, fused=True))

    def step(self, rate: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = rate
            with Float32Products() if self._on_cpu else nullcontext():
                part.step()
            part.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """The whole state, as `weight name/what`. The rest follows from the settings and the step."""
        return {
            f"{name}/{what}": value
            for name, parameter in self._parameters.items()
            for part in self._parts
            for what, value in part.state.get(parameter, {}).items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        owner = {each: part for part in self._parts for group in part.param_groups for each in group["params"]}
        for key, value in tensors.items():
            name, what = key.split("/")
            parameter = self._parameters[name]
            owner[parameter].state[parameter][what] = value.to(parameter.device, copy=True)
