"""Acceptance length over a store's documents, with its interval."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.remote import for_reading
from dflash_shared.store.head import Embedding, Head
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note, progress
from dflash_train.checkpoints import is_not_optimizer
from dflash_train.loading import load_drafter, require_fit
from dflash_train.model import Drafter
from dflash_train.precision import compute_dtype
from dflash_train.published import CONFIG_FILE
from dflash_train.replay import Step, match_lengths, slot_cross_entropy, walk
from dflash_train.run_folder import RUN_FILE
from dflash_train.states import StateDecoder

_RESAMPLES = 4000


@dataclass(frozen=True)
class Replayed:
    """One document."""

    steps: list[Step]
    loss: float  # summed over `slots`
    slots: int

    @property
    def tokens(self) -> int:
        return sum(step.produced for step in self.steps)


@dataclass(frozen=True)
class Acceptance:
    acceptance_length: float
    interval: tuple[float, float] | None  # 95%, over documents; one document gives none
    loss: float  # mean cross-entropy of a slot
    steps: int
    tokens: int
    documents: int
    by_position: list[float | None]  # the share of steps that accept drafted token 1, 2, ...


def evaluate(
    path: str, checkpoint: str, store_path: str, split: str, limit: int | None, device_name: str
) -> dict[str, Any]:
    store = open_store(store_path)
    members = replayable(store, split, limit)
    if not members:
        cure = "extract longer answers" if store.members(split) else "choose another --split"
        raise DFlashError(f"the store {store_path} has no answer to replay in --split {split}; {cure}")
    device = pick_device(device_name)
    with for_reading(path, [RUN_FILE, CONFIG_FILE], is_not_optimizer) as folder:
        saved = load_drafter(folder, checkpoint)
    require_fit(saved, store, path)
    same_target = saved.target_fingerprint == store.manifest.target.fingerprint
    if not same_target:
        note(f"warning: {path} was trained for other weights than those of the store's target")
    with enough_memory("choose another --device"), progress("eval", len(members), "documents") as advance:
        ends = store.ends(device, compute_dtype(device))
        documents = replay(saved.drafter.to(device), store, members, *ends, advance)
    return asdict(summarise(documents, saved.drafter.config.block_size)) | {
        "split": split,
        "answers": _answers(store, members),
        "same_target": same_target,
        "control": saved.drafter.config.control,
    }


def replayable(store: Store, split: str, limit: int | None) -> list[tuple[str, int]]:
    """The split's documents that have an anchor, or `limit` of them spread evenly."""
    members = [(name, index) for name, index in store.members(split) if store.index(name)["anchors"][index]]
    count = min(limit or len(members), len(members))
    return [members[n * len(members) // count] for n in range(count)]


def replay(
    drafter: Drafter,
    store: Store,
    members: Sequence[tuple[str, int]],
    embedding: Embedding,
    head: Head,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Replayed]:
    decoder = StateDecoder(store, drafter.config, head.weight.device)
    documents = []
    for split, index in members:
        document = store.read(split, index, drafter.config.layers)
        inputs = drafter, document, decoder.clean(document), embedding, head
        steps, losses = list(walk(document.loss_mask, match_lengths(*inputs))), slot_cross_entropy(*inputs)
        documents.append(Replayed(steps, losses.sum().item(), len(losses)))
        advance(1)
    return documents


def summarise(documents: Sequence[Replayed], block_size: int) -> Acceptance:
    tokens, counts = np.array([(each.tokens, len(each.steps)) for each in documents]).T
    matched, left = np.array([(step.matched, step.left) for each in documents for step in each.steps]).T
    return Acceptance(
        acceptance_length=float(tokens.sum() / counts.sum()),
        interval=ratio_interval(tokens, counts) if len(documents) > 1 else None,
        loss=sum(each.loss for each in documents) / sum(each.slots for each in documents),
        steps=int(counts.sum()),
        tokens=int(tokens.sum()),
        documents=len(documents),
        by_position=[
            float((matched[left >= slot] >= slot).mean()) if left.max() >= slot else None
            for slot in range(1, block_size)
        ],
    )


def ratio_interval(tokens: np.ndarray, steps: np.ndarray) -> tuple[float, float]:
    """A percentile bootstrap of whole documents, because the steps of one document are not independent."""
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(steps), size=len(steps)) for _ in range(_RESAMPLES))
    low, high = np.quantile([tokens[draw].sum() / steps[draw].sum() for draw in draws], [0.025, 0.975])
    return float(low), float(high)


def _answers(store: Store, members: Sequence[tuple[str, int]]) -> str:
    """Whose answers these are, which decides what replay means."""
    manifest = store.manifest
    sources = {int(store.index(split)["source"][index]) for split, index in members}
    samplings = [manifest.sources[source].sampling or {} for source in sources]
    if any(each.get("weights") != manifest.target.fingerprint for each in samplings):
        return "unknown"
    return "greedy" if all(each.get("temperature") == 0 for each in samplings) else "sampled"
