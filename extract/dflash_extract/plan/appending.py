"""Warning that the data of an `--append` decodes much worse than the store's first data.

A codec's principal components are fitted once, to the first data. Text of another kind can lie outside them.
"""

import numpy as np
import torch

from dflash_extract.plan.prefixes import shared_length
from dflash_extract.plan.request import Request
from dflash_extract.plan.statistics import sample_documents, sampled_length
from dflash_extract.target.runner import Runner
from dflash_shared.store import codecs
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_DOCUMENTS = 16  # of the first data, and of the new
_MUCH_WORSE_DECIBELS = 2.0


def warn_if_coded_worse(request: Request, first: Part, new_documents: list[list[int]], target: Runner) -> None:
    """Run the target on some old and some new documents, and compare what the store's codec leaves of them."""
    split = first.manifest.splits["train"]
    if split.codec not in (codecs.JOINT, codecs.PRINCIPAL) or not split.documents:
        return
    codec = first.codec("train", first.manifest.layers)
    old = _decibels(codec, _old_documents(first, request.settings.max_length), target)
    new = _decibels(codec, [new_documents[index] for index in _spread(len(new_documents))], target)
    if new < old - _MUCH_WORSE_DECIBELS:
        note(
            f"warning: the store's codec keeps {new:.1f} dB of the states of {request.data_name}, and {old:.1f} dB of "
            "its first data's; for tables that suit this data, give it a --store of its own and train with --add-store"
        )


def _old_documents(first: Part, max_length: int) -> list[list[int]]:
    """Choose documents that the tables were not fitted to, if there are any, since those of the sample do better."""
    manifest = first.manifest
    split = manifest.splits["train"]
    every = np.arange(split.documents)
    unfitted = np.setdiff1d(every, sample_documents(split, manifest.covariance_channels))
    candidates = unfitted if len(unfitted) else every
    longest = min(max_length, sampled_length(manifest.format_version) or max_length)
    return [first.tokens("train", index)[:longest] for index in candidates[_spread(len(candidates))].tolist()]


def _spread(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _DOCUMENTS)).astype(int)


@torch.inference_mode()
def _decibels(codec: codecs.Codec, documents: list[list[int]], target: Runner) -> float:
    """Return the median token's signal over error, of standardised channels. Shared prefixes do not count."""
    mean = codec.tables["mean"].to(target.device)
    scale = codec.tables["scale"].to(target.device)
    ratios = []
    for tokens in documents:
        shared = max((shared_length(tokens, other) for other in documents if other is not tokens), default=0)
        first_own = min(shared, len(tokens) - 1)
        states = target.forward([torch.tensor(tokens, dtype=torch.int32)]).hidden[first_own:].float()
        error = codec.decode(codec.encode(states)) - states
        signal_size = ((states - mean) / scale).flatten(1).norm(dim=1)
        error_size = (error / scale).flatten(1).norm(dim=1)
        ratios.append(signal_size / error_size)
    return float(20 * torch.cat(ratios).nanmedian().log10())
