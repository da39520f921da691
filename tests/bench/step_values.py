"""The tuned path's loss and gradients against plain float32 code, on one row at full size.

    python tests/bench/step_values.py [SHAPE]

Tests compare them at small sizes, where other kernels are chosen and no index is large. It fails if they differ by more
than rounding explains.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench.step import DEVICE, SHAPES
from bench.synthetic import synthetic_store
from dflash_shared import open_store
from dflash_shared.devices import pick_device
from dflash_train.data.batches import Batches
from dflash_train.run.resolve import resolve
from dflash_train.settings import TrainSettings
from dflash_train.training.step import Trainer

# Of a matrix's gradient. A wrong mask, scale or layout gives an error of about 1.
LARGEST_ERROR = {"bfloat16": 0.1, "float8": 0.5}


def loss_and_gradients(store, flags):
    settings = resolve(TrainSettings(store=store.path, out="unused", steps=100, local_start=False, **flags), store)
    trainer = Trainer(store, settings, pick_device(DEVICE.type))
    result = trainer.forward(50, Batches(store, settings).sequence(50, 0))
    loss = (result.loss * result.weight).sum() / result.weight.sum()
    loss.backward()
    return loss.item(), {name: each.grad.cpu() for name, each in trainer.drafter.named_parameters() if each.ndim == 2}


def main(shape="large"):
    sizes, flags = SHAPES[shape]
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        made = {"layers": 5, "codec": "int4", "shards": 1, "documents_per_shard": 8, "top_k": 32}
        store = open_store(synthetic_store(Path(folder), **made, **sizes))
        plain = {"precision": "float32", "compile": False, "flex_attention": False}
        exact_loss, exact = loss_and_gradients(store, flags | plain)
        for precision, limit in LARGEST_ERROR.items():
            torch.compiler.reset()
            loss, gradients = loss_and_gradients(store, flags | {"precision": precision, "compile": True})
            errors = {
                name: ((each - exact[name]).norm() / exact[name].norm()).item() for name, each in gradients.items()
            }
            worst = max(errors, key=errors.get)
            line = {"precision": precision, "loss": loss, "float32_loss": exact_loss, "worst_gradient": worst}
            print(json.dumps(line | {"error": errors[worst]}), flush=True)
            failed |= not (all(error < limit for error in errors.values()) and abs(loss / exact_loss - 1) < 0.01)
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
