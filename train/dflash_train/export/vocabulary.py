"""`export --draft-vocab`: an LM head with only the commonest tokens, which makes each draft cheaper.

The LM head is most of a small drafter's work, yet most tokens are too rare ever to be drafted correctly. The output of
the target does not change: a token that is left out is simply never guessed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.storage.retry import in_threads
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note
from dflash_train.run.folder import RunInfo, find_store

_MOST_DOCUMENTS = 10_000  # that are counted of each source in each store
_WARNING_SHARE = 0.05  # of one source's answer tokens


class _Sampled(NamedTuple):
    store: Store
    split: str
    number: int
    stride: int  # how many documents it stands for


def stores_of_run(run: str, info: RunInfo, moved_to: Path | str | None) -> list[Store]:
    """Open the stores that the run was trained on, or only the one that `--store` gives."""
    if not moved_to:
        return [find_store(run, info, each, "--draft-vocab needs it, so give it as --store") for each in info.store_ids]
    store = open_store(moved_to)
    if store.manifest.target.fingerprint != info.target.fingerprint:
        raise DFlashError(f"{store.path} is for other weights than the run's target; give the run's own as --store")
    return [store]


def choose_tokens(size: int, stores: Sequence[Store], info: RunInfo) -> Tensor:
    """Return the ids, ascending, of the commonest tokens in the training answers, with sources mixed as in the run."""
    if size >= info.target.vocab_size:
        raise DFlashError(f"--draft-vocab {size} is not below the target's {info.target.vocab_size:,} tokens; lower it")
    sample = _sample(stores, "train")
    mix = info.data.shares if info.data else {}
    sample = {name: own for name, own in sample.items() if name in mix} or sample
    if not sample:
        raise DFlashError(f"{stores[0].path} has no training answers to choose tokens by; give another --store")
    frequency = torch.zeros(info.target.vocab_size, dtype=torch.float64)
    for name, answer, weight in _answers(sample):
        frequency.index_add_(0, answer, frequency.new_full(answer.shape, mix.get(name, 1) * weight))
    frequency[info.target.stop_token_ids] = torch.inf
    # Among unseen tokens the lowest ids win, which in most tokenizers are the commonest.
    tokens = frequency.sort(descending=True, stable=True).indices[:size].sort().values

    # Held-out answers show the true loss, and also that of a source which the run left out.
    is_dropped = torch.ones_like(frequency).index_fill(0, tokens, 0)
    lost: dict[str, float] = defaultdict(float)
    for name, answer, weight in _answers(sample | _sample(stores, "val")):
        lost[name] += weight * float(is_dropped[answer].sum())
    losers = [name for name, share in lost.items() if share > _WARNING_SHARE]
    if losers:
        worst = max(losers, key=lost.__getitem__)
        others = f", and over {_WARNING_SHARE:.0%} of those of {len(losers) - 1:,} more" if len(losers) > 1 else ""
        note(
            f"warning: --draft-vocab {size} cannot draft {lost[worst]:.0%} of the answer tokens of the source {worst}"
            f"{others}; compare this export with the run in `dflash-train eval`, or raise it"
        )
    return tokens


def _sample(stores: Sequence[Store], split: str) -> dict[str, list[_Sampled]]:
    """For each source that has answers in the split, choose evenly spaced documents."""
    sample: dict[str, list[_Sampled]] = defaultdict(list)
    for store in stores:
        index = store.index(split)
        by_source = defaultdict(list)
        for number in np.flatnonzero(index["supervised"]).tolist():
            by_source[store.manifest.sources[index["source"][number]].source_name].append(number)
        for name, own in by_source.items():
            stride = -(-len(own) // _MOST_DOCUMENTS)
            sample[name] += [_Sampled(store, split, number, stride) for number in own[::stride]]
    return sample


def _answers(sample: dict[str, list[_Sampled]]) -> Iterator[tuple[str, Tensor, float]]:
    """Yield each document's source, its answer tokens, and the share of its source that each token stands for."""
    documents = [(name, each) for name, own in sample.items() for each in own]
    totals: Counter[str] = Counter()
    for name, each in documents:
        totals[name] += each.stride * int(each.store.index(each.split)["supervised"][each.number])
    read = in_threads(lambda each: each.store.tokens_and_mask(each.split, each.number), (each for _, each in documents))
    for (name, each), (tokens, mask) in zip(documents, read, strict=True):
        yield name, tokens[mask], each.stride / totals[name]
