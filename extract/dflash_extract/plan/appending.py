"""Warning that the data of an `--append` decodes much worse than the store's first data.

A codec's principal components are fitted once, to the first data. Text of another kind can lie outside them.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from dflash_extract.plan.statistics import sample_documents, sampled_length
from dflash_extract.target.runner import Runner
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_DOCUMENTS = 16  # of the first data, and of the new
_MUCH_WORSE_DECIBELS = 2.0


def warn_if_coded_worse(first: Part, new_documents: list[list[int]], target: Runner, data_name: str) -> None:
    """Run the target on some old and some new documents, and compare what the store's codec leaves of them."""
    if not first.manifest.joint_components or not first.manifest.splits["train"].documents:
        return
    new_tokens = [torch.tensor(new_documents[index], dtype=torch.int32) for index in _spread(len(new_documents))]
    old = _decibels(first, _old_documents(first), target)
    new = _decibels(first, new_tokens, target)
    if new < old - _MUCH_WORSE_DECIBELS:
        note(
            f"warning: the store's codec keeps {new:.1f} dB of the states of {data_name}, and {old:.1f} dB of its "
            "first data's; for tables that suit this data, give it a --store of its own and train with --add-store"
        )


def _old_documents(first: Part) -> Iterator[Tensor]:
    """Yield documents that the tables were not fitted to, if there are any, since those of the sample do better."""
    manifest = first.manifest
    split = manifest.splits["train"]
    every = np.arange(split.documents)
    unfitted = np.setdiff1d(every, sample_documents(split, manifest.covariance_channels))
    candidates = unfitted if len(unfitted) else every
    for index in candidates[_spread(len(candidates))].tolist():
        tokens = first.document("train", ["tokens", "loss_mask"], index)["tokens"]
        yield tokens[: sampled_length(manifest.format_version)]


def _spread(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _DOCUMENTS)).astype(int)


@torch.inference_mode()
def _decibels(first: Part, documents: Iterable[Tensor], target: Runner) -> float:
    """Return signal over error, of channels that are standardised. It is the median token's, so sinks do not count."""
    codec = first.codec("train", first.manifest.layers)
    mean = codec.tables["mean"].to(target.device)
    scale = codec.tables["scale"].to(target.device)
    ratios = []
    for tokens in documents:
        states = target.forward([tokens]).hidden.float()
        error = codec.decode(codec.encode(states)) - states
        signal_size = ((states - mean) / scale).flatten(1).norm(dim=1)
        error_size = (error / scale).flatten(1).norm(dim=1)
        ratios.append(signal_size / error_size)
    return float(20 * torch.cat(ratios).nanmedian().log10())
