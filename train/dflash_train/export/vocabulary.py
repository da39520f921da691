"""`export --draft-vocab`: an LM head with only the commonest tokens, which makes each draft cheaper.

The head is most of a small drafter's work, yet most tokens are too rare ever to be drafted correctly. The output of the
target does not change: a token that is left out is simply never guessed.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import read_toml
from dflash_shared.storage.threads import in_threads
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note
from dflash_train.formats.run_folder import SETTINGS_FILE, RunInfo

_MOST_DOCUMENTS = 10_000  # that are counted of each source in each store
_WARNING_SHARE = 0.05  # of one source's answer tokens


def stores_of_run(run: Path, info: RunInfo, moved_to: Path | str | None) -> list[Store]:
    """Open the stores that the run was trained on, or only the one that `--store` gives."""
    config: dict[str, Any] = {"store": moved_to} if moved_to else read_toml(str(run / SETTINGS_FILE))
    try:
        stores = [open_store(path) for path in (config["store"], *config.get("add_store", ()))]
    except DFlashError as error:
        if moved_to:
            raise
        cause = str(error).partition(";")[0]
        raise DFlashError(f"--draft-vocab needs the run's store, but {cause}; give it as --store") from None
    for store in stores:
        if store.manifest.target.fingerprint != info.target.fingerprint:
            raise DFlashError(f"{store.path} is for other weights than the run's target; give the run's own as --store")
    return stores


def choose_tokens(size: int, stores: Sequence[Store], info: RunInfo) -> Tensor:
    """Return the ids, ascending, of the commonest tokens in the training answers, with sources mixed as in the run."""
    if size >= info.target.vocab_size:
        raise DFlashError(f"--draft-vocab {size} is not below the target's {info.target.vocab_size:,} tokens; lower it")
    counts = _answer_counts(stores, "train")
    mix = info.data.shares if info.data else {}
    counts = {name: own for name, own in counts.items() if name in mix} or counts
    if not counts:
        raise DFlashError(f"{stores[0].path} has no training answers to choose tokens by; give another --store")
    frequency = sum((mix.get(name, 1) * own / own.sum() for name, own in counts.items()), torch.tensor(0.0))
    frequency[info.target.stop_token_ids] = torch.inf
    # Among unseen tokens the lowest ids win, which in most tokenizers are the commonest.
    tokens = frequency.sort(descending=True, stable=True).indices[:size].sort().values

    # Held-out answers show the true loss, and also that of a source which the run left out.
    for name, own in (counts | _answer_counts(stores, "val")).items():
        lost = 1 - float(own[tokens].sum() / own.sum())
        if lost > _WARNING_SHARE:
            note(
                f"warning: --draft-vocab {size} cannot draft {lost:.0%} of the answer tokens of the source {name}; "
                "compare this export with the run in `dflash-train eval`, or raise it"
            )
    return tokens


def _answer_counts(stores: Sequence[Store], split: str) -> dict[str, Tensor]:
    """For each source that has answers in the split, count how often each token is in them: `[vocabulary]`."""
    counts: dict[str, Tensor] = {}
    for store in stores:
        index = store.index(split)
        names = np.array([source.source_name for source in store.manifest.sources])[index["source"]]
        for name in np.unique(names[index["supervised"] > 0]).tolist():
            own = np.flatnonzero((names == name) & (index["supervised"] > 0))
            stride = -(-len(own) // _MOST_DOCUMENTS)
            total = counts.setdefault(name, torch.zeros(store.manifest.target.vocab_size, dtype=torch.float64))
            for tokens, mask in in_threads(partial(store.tokens_and_mask, split), own[::stride].tolist()):
                total.index_add_(0, tokens[mask], total.new_full([int(mask.sum())], stride))
    return counts
