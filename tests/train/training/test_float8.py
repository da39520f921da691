"""`--precision float8`, as a CPU emulates it."""

import pytest
import torch
from safetensors.torch import load_file

from dflash_train.data.batches import Batches
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.training import parallel
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, resolved, train

CPU = torch.device("cpu")
PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def converted(drafter):
    return {name for name, module in drafter.named_modules() if type(module).__name__ == "Float8Linear"}


def rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.detach().abs().max().double()
    return (tensor.detach().double() * scale).float().to(dtype).double() / scale


def test_a_matmul_and_its_gradients_are_those_of_operands_rounded_to_fp8(store):
    layer = Trainer(store, resolved(store, precision="float8"), CPU).drafter.fc
    torch.manual_seed(0)
    inputs = torch.randn(37, layer.in_features).bfloat16().requires_grad_()
    grad_outputs = torch.randn(37, layer.out_features).bfloat16()
    outputs = layer(inputs)
    outputs.backward(grad_outputs)

    x = rounded(inputs, torch.float8_e4m3fn)
    weight = rounded(layer.weight, torch.float8_e4m3fn)
    gradient = rounded(grad_outputs, torch.float8_e5m2)
    pairs = [(outputs, x @ weight.T), (inputs.grad, gradient @ weight), (layer.weight.grad, gradient.T @ x)]
    for found, expected in pairs:
        assert (found - expected).norm() < 0.005 * expected.norm()  # the result's own bfloat16
    assert (outputs - inputs.float() @ layer.weight.T).norm() > 0.02 * outputs.norm()


@pytest.mark.parametrize("kind", DRAFTERS)
def test_fc_and_the_projections_are_in_float8_and_the_gradient_stays_near_bfloat16s(store, kind):
    gradients = {}
    for precision in ("bfloat16", "float8"):
        settings = resolved(store, drafter=kind, precision=precision)
        trainer = Trainer(store, settings, CPU)
        result = trainer.forward(1, Batches(store, settings).sequence(1, 0))
        (result.loss * result.weight).sum().backward()
        gradients[precision] = trainer.drafter.fc.weight.grad
    names = converted(trainer.drafter)
    assert len(names) == 1 + 2 * len(PROJECTIONS)
    assert {name.rpartition(".")[2] for name in names} == {"fc", *PROJECTIONS}
    assert 0.01 < (gradients["float8"] - gradients["bfloat16"]).norm() / gradients["bfloat16"].norm() < 0.25


def test_a_layer_of_a_size_that_fp8_kernels_do_not_take_stays_in_bfloat16(store):
    trainer = Trainer(store, resolved(store, precision="float8", intermediate_size=40), CPU)
    assert {name.rpartition(".")[2] for name in converted(trainer.drafter)} == {
        "fc",
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
    }


@pytest.mark.slow
def test_a_run_learns_as_in_float32_and_saves_the_same_layout(own_answers, learned, tmp_path):
    flags = {"store": own_answers.path, "steps": 150, "lr": 1e-2, "loss": "ce", "precision": "float8"}
    train("run", out=tmp_path, **flags, **SMALL_DRAFTER)
    ours, plain = (train.json("eval", run, store=own_answers.path) for run in (tmp_path, learned))
    assert ours["loss"] == pytest.approx(plain["loss"], rel=0.05)
    ours, plain = (load_file(run / "checkpoints/step-0000150/model.safetensors") for run in (tmp_path, learned))
    assert {name: each.dtype for name, each in ours.items()} == {name: each.dtype for name, each in plain.items()}


@pytest.mark.parametrize("dry_run", [{}, {"dry_run": True}])
def test_without_torchao_nothing_is_written(store, dry_run, tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "find_spec", lambda _: None)
    assert "'.[float8]'" in train.refusal("run", store=store.path, out=tmp_path / "r", precision="float8", **dry_run)
    assert not (tmp_path / "r").exists()


def test_a_gpu_from_before_ada_is_refused(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(parallel.DFlashError, match="A100 has no FP8 matmuls; use --precision bfloat16"):
        parallel.require_float8(torch.device("cuda"))
