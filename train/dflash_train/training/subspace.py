"""Restricting `fc` to the subspace that a `--bits` store keeps.

Up to 1 bit a value, decoded states lie in the span of the stored components and the mean, but an engine serves exact
states. Outside that span, `fc` holds its initial weights and what AdamW's per-element updates add, which no loss has
checked. So an AdamW run ends by zeroing that part, which leaves `fc`'s outputs on decoded states as they were.

Muon gains less from this, and a drafter that has seen exact states loses. tests/bench/subspace.py measures both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_shared.store.codecs import Codec
from dflash_shared.store.principal import Principal
from dflash_shared.store.reader import Store
from dflash_train.run.folder import RunInfo
from dflash_train.runtime.ranks import full_tensor
from dflash_train.training.step import Trainer


@torch.no_grad()
def restrict_fc(trainer: Trainer, stores: Sequence[Store], info: RunInfo) -> None:
    """Restrict an AdamW run's `fc`, if these stores are all that it has ever seen. Every rank must call this."""
    settings, drafter = trainer.settings, trainer.drafter
    own_ids = {store_id for store in stores for store_id in store.ids}
    saw_other_states = any(stage.init or set(stage.store_ids) - own_ids for stage in info.stages(settings.steps))
    if settings.optimizer != "adamw" or settings.control or saw_other_states:
        return
    codecs = dict.fromkeys(part.codec("train", settings.layers) for store in stores for part in store.parts)
    weight = restricted(full_tensor(drafter.fc.weight), drafter.input_scale, list(codecs))
    trainer.set_weight("fc.weight", weight)


def restricted(weight: Tensor, input_scale: Tensor, codecs: Sequence[Codec]) -> Tensor:
    """Return `fc`'s weight `[hidden, channels]` with zeros for the directions that none of the codecs can give.

    The projection is orthogonal in the first codec's scaling of the channels, so it drops what that codec drops.
    """
    spans = [codec.span() if isinstance(codec, Principal) else None for codec in codecs]
    columns = [span for span in spans if span is not None]
    if len(columns) < len(codecs) or sum(span.shape[1] for span in columns) >= weight.shape[1]:
        return weight
    scale = codecs[0].tables["scale"].flatten().to(weight.device)
    kept = torch.linalg.qr(torch.cat(columns, dim=1).to(weight.device) / scale[:, None]).Q
    to_inputs = input_scale.flatten() * scale
    return (weight * to_inputs) @ kept @ kept.T / to_inputs
