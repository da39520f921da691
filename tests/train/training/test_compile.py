import shutil
from functools import partial

import pytest
import torch

from dflash_shared import open_store
from dflash_shared.target_head import LMHead
from dflash_train.data.batches import Batches
from dflash_train.training.step import Trainer
from support.helpers import extract, resolved

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TOLERANCE = 0.05 if DEVICE.type == "cuda" else 1e-4  # bfloat16, and float32


def most_varied_steps(batches):
    """Steps on both sides of the noise's ramp, and those with the extreme and the middle value of each size."""
    tokens, blocks, slots = {}, {}, {}
    for step in range(2, 61):
        (row,) = batches(step)
        tokens[len(row.blocks.positions)] = step
        blocks[len(row.blocks.anchors)] = step
        slots[len(row.label_indices)] = step
    steps = {2, 3, 60}
    for step_by_size in (tokens, blocks, slots):
        sizes = sorted(step_by_size)
        assert len(sizes) > 2
        steps |= {step_by_size[size] for size in (sizes[0], sizes[len(sizes) // 2], sizes[-1])}
    return sorted(steps)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("kind", ["dflash", "dspark", "dflash2", "lilicorr", "dspine"])
@pytest.mark.slow
def test_compiled_steps_equal_eager_ones_and_nothing_compiles_after_the_first(
    store, joint_store, kind, tmp_path, monkeypatch
):
    torch.compiler.reset()
    if kind != "dflash" and DEVICE.type == "cpu":  # the same graphs, without a minute in the C++ compiler
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(LMHead, "chunk_tokens", 100)  # several chunks, the last of them not full
    varied = {"steps": 200, "max_anchors": 96, "sliding_layers": 1, "sliding_window": 6, "weighting": "streak"}
    # Two of the kinds read lossy stores, so that those codecs' decoders are compiled too.
    if kind == "dflash":
        store = joint_store
    if kind == "dspark":
        extract("convert", store.path, tmp_path / "coded", bits=2)
        store = open_store(tmp_path / "coded")
    if kind != "dflash":
        varied |= {"optimizer": "muon", "max_anchors": 56, "train_vocab": 230}
    eager = Trainer(store, resolved(store, compile=False, drafter=kind, **varied), DEVICE)
    compiled = Trainer(store, resolved(store, compile=True, drafter=kind, **varied), DEVICE)
    batches = Batches(store, eager.settings)
    losses = []
    for trainer in (eager, compiled):
        result = trainer.forward(2, batches(2)[0])
        losses.append(result.loss.detach())
        (result.loss * result.weight).sum().backward()
    assert (losses[0] - losses[1]).norm() < TOLERANCE * losses[0].norm()
    for (name, one), other in zip(eager.drafter.named_parameters(), compiled.drafter.parameters(), strict=True):
        assert (one.grad - other.grad).norm() <= TOLERANCE * one.grad.norm(), name

    compiled.step(1, batches(1))
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in most_varied_steps(batches):
            compiled.step(step, batches(step))
