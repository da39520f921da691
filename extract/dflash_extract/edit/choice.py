"""Chooses among a store's documents: by their source, or at random. `matching` finds those of a data file."""

from collections.abc import Container, Sequence

import numpy as np

from dflash_shared.errors import DFlashError
from dflash_shared.store import layout
from dflash_shared.store.reader import Store
from dflash_shared.store.sources import abridged


def source_names(stores: Sequence[Store], asked: Sequence[str] = ()) -> list[str]:
    """Return the names of the stores' sources, which must include those that `--source` has `asked` for."""
    names = list(dict.fromkeys(source.source_name for store in stores for source in store.manifest.sources))
    if unknown := set(asked).difference(names):
        raise DFlashError(f"--source {min(unknown)} is not in the store; choose among {', '.join(abridged(names))}")
    return names


class Choice:
    """The documents that stay, at first those of the sources with these `names`. All indices count through all parts.

    is_kept: [documents], the training split's and then the validation split's.
    sources: [documents], the source of each.
    """

    def __init__(self, store: Store, names: Container[str]) -> None:
        self.store = store
        is_wanted = np.array([source.source_name in names for source in store.manifest.sources])
        self.sources = np.concatenate([store.index(split)["source"] for split in layout.SPLITS])

        # A document that is stored once for several sources passes to the first of them that stays.
        copies = store.copies()
        copies = copies[is_wanted[copies["source"]]]
        _, firsts = np.unique(copies["document"], return_index=True)
        heirs = firsts[~is_wanted[self.sources[copies["document"][firsts]]]]
        self.sources[copies["document"][heirs]] = copies["source"][heirs]
        self._copies = np.delete(copies, heirs)
        self.is_kept = is_wanted[self.sources]

    def copies(self) -> np.ndarray:
        """Return the `layout.COPY`s of the documents that stay."""
        return self._copies[self.is_kept[self._copies["document"]]]


def keep_sample(choices: Sequence[Choice], count: int) -> None:
    """Keep that many of all the documents that are kept so far. A smaller sample lies within a larger one."""
    is_kept = np.concatenate([choice.is_kept for choice in choices])
    sizes = [choice.store.manifest.splits[split].documents for choice in choices for split in layout.SPLITS]
    is_val = np.repeat([False, True] * len(choices), sizes)
    draws = np.random.default_rng(seed=0).random(len(is_kept))
    for place, is_member in enumerate([is_kept & ~is_val, is_kept & is_val]):
        if is_member.any():  # each split's first moves to the front of the draw, so that both get one
            draws[np.where(is_member, draws, np.inf).argmin()] = place - 2
    is_kept &= np.where(is_kept, draws, np.inf).argsort().argsort() < count
    ends = np.cumsum([len(choice.is_kept) for choice in choices])
    for choice, own in zip(choices, np.split(is_kept, ends[:-1]), strict=True):
        choice.is_kept = own
