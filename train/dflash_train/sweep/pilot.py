"""`dflash-train pilot`: choose the anchor layers, from a small store that has many of the target's layers.

To train a drafter for every set of layers would take thousands of runs. One drafter can stand in for them all:

1. Train it with a random few of the layers in each step, and zeros in place of the others.
2. Add layers one at a time, each time the one that lowers its loss most. That gives the best three, four and five.
3. Check those against evenly spaced layers in an ordinary sweep, whose drafters read nothing else.
"""

import os
from collections.abc import Sequence
from contextlib import closing

import tomli_w
import torch

from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.drafter_files import evenly_spaced_layers
from dflash_shared.errors import DFlashError
from dflash_shared.settings import read_toml, shown
from dflash_shared.storage.location import Location
from dflash_shared.store.reader import Store, manifest_files, open_store
from dflash_shared.terminal import note, progress
from dflash_train.data.batches import Batches, prefetch
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.run.resolve import resolve
from dflash_train.settings import PilotSettings, TrainSettings
from dflash_train.training.step import Trainer

PILOT_FILE = "pilot.toml"
_SIZES = (3, 4, 5)
_SCORED_SEQUENCES = 16
# What a run's own config.toml may hold that does not carry over to other layers.
_LEFT_OUT = {"out", "seed", "epochs", "layers", "noise_layers", "add_store", "init", "from_checkpoint"}


def write_sweep(settings: PilotSettings) -> str:
    """Take steps 1 and 2, unless an earlier command has. Return the path of the sweep file for step 3."""
    store = open_store(settings.store)
    if len(store.layers) <= max(_SIZES):
        raise DFlashError(f"{store.path} has only {len(store.layers)} layers; extract a sample with more --layers")
    if not store.document_ids("val"):
        raise DFlashError(f"{store.path} has no held-out documents to compare on; extract it with a --val-fraction")
    config = read_toml(str(settings.config)) if settings.config else {}
    base = {name: value for name, value in config.items() if name not in _LEFT_OUT}
    base |= settings.model_dump(mode="json", include={"store", "steps", "device"}) | {"eval_every": 0}
    asked = TrainSettings.load(base | {"out": settings.out})

    place = Location(settings.out, inputs=manifest_files(settings.store))
    path = os.path.join(settings.out, PILOT_FILE)
    if place.read(PILOT_FILE):
        earlier = read_toml(path)
        if earlier.get("base") != base:
            raise DFlashError(f"{path} has other settings; repeat those, or choose another --out")
        variants = earlier["variants"]
    else:
        with enough_memory("extract fewer layers, or lower token_budget in --config"):
            ranked = ranked_layers(store, asked)
        even: list[int] = []
        for wanted in evenly_spaced_layers(store.manifest.target.num_layers):  # or the nearest that the store has
            even.append(min((abs(layer - wanted), layer) for layer in store.layers if layer not in even)[1])
        variants = {"evenly spaced": {"layers": sorted(even)}}
        variants |= {f"best {size}": {"layers": sorted(ranked[:size])} for size in _SIZES}
    sweep = {"seeds": list(range(settings.seeds)), "base": base, "variants": variants}
    place.write(PILOT_FILE, tomli_w.dumps(sweep).encode())
    for name, changes in variants.items():
        note(f"{name}: --layers {shown(changes['layers'])}")
    return path


def ranked_layers(store: Store, asked: TrainSettings) -> list[int]:
    """Return the five most useful layers, in the order in which they were added."""
    # Losses can be compared only under slot weights that do not depend on the drafter.
    asked = asked.model_copy(update={"weighting": "decay", "noise_start": 0.0})
    settings = resolve(asked, store)
    device = pick_device(settings.device)
    trainer = Trainer(store, settings, device)
    load = Batches(store, settings, device=device)
    full_scale = trainer.drafter.input_scale.clone()

    def read_only(layers: Sequence[int]) -> None:
        is_read = torch.tensor([layer in layers for layer in settings.layers], device=device)
        trainer.drafter.input_scale.copy_(full_scale * is_read[:, None])

    with (
        progress("pilot", settings.steps, "steps") as advance,
        closing(prefetch(load, range(1, settings.steps + 1), settings.prefetch)) as batches,
    ):
        for batch in batches:
            generator = numpy_generator(settings.seed, Stream.LAYERS, batch.step)
            read_only(generator.permutation(settings.layers)[: generator.integers(max(_SIZES)) + 1].tolist())
            trainer.step(batch.step, batch.value)
            advance(1)

    sequences = [load.sequence(settings.steps + 1 + number, 0) for number in range(_SCORED_SEQUENCES)]
    ranked: list[int] = []

    @torch.no_grad()
    def loss_with(layer: int) -> float:
        read_only([*ranked, layer])
        results = (trainer.forward(settings.steps, sequence) for sequence in sequences)
        return sum(float((result.loss * result.weight).sum()) for result in results)

    while len(ranked) < max(_SIZES):
        ranked.append(min((layer for layer in settings.layers if layer not in ranked), key=loss_with))
    return ranked
