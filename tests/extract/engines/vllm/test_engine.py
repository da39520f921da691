"""The engine's processes, with a stand-in for the `vllm` package. tests/vllm has the real one."""

import os
import sys

import psutil
import pytest
import torch

from dflash_extract.engines.vllm.engine import Engine, SharedBuffer, rank_variables
from dflash_extract.engines.vllm.rank import _explained
from dflash_shared.errors import DFlashError
from support.forward import CPU

# Its ranks meet as vLLM's do. The last one then fails at its first batch, while any other waits for it.
STAND_IN = """
import dataclasses, os, sys, time, types
import torch, torch.distributed as dist

platform = types.SimpleNamespace(device_type="cpu")
platforms = sys.modules["vllm.platforms"] = types.SimpleNamespace(current_platform=platform)
SamplingParams = dict

@dataclasses.dataclass
class EngineArgs:
    enforce_eager: bool

class LLM:
    def __init__(self, fault):
        dist.init_process_group("gloo")
        self.fault = fault

    def collective_rpc(self, call):
        return [types.SimpleNamespace(execute_model=None)]

    def enqueue(self, *_, **__):
        if dist.get_rank() < dist.get_world_size() - 1:
            time.sleep(600)
        if self.fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        print("an illegal memory access. More text", flush=True)
        os._exit(7)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    buffer = SharedBuffer((2, 8, 4), torch.float32, CPU)
    before = set(psutil.Process().children())
    yield lambda ranks, **arguments: Engine(arguments, [CPU] * ranks, buffer)
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_rank_that_crashes_ends_the_others_even_under_torchrun(start, monkeypatch):
    for name, value in {"RANK": 5, "WORLD_SIZE": 8, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    before = dict(os.environ)
    engine = start(2, fault="crash")
    assert os.environ == before
    with pytest.raises(DFlashError, match="vLLM exited with status 7 after printing `an illegal memory access`;"):
        engine.prefill([torch.tensor([1, 2])], predict=False)


def test_running_out_of_memory_names_the_flags(start):
    engine = start(1, fault="memory")
    with pytest.raises(DFlashError, match="vLLM ran out of memory; raise --gpus-per-worker"):
        engine.prefill([torch.tensor([1, 2])], predict=False)


@pytest.mark.parametrize(
    ("message", "told"),
    [
        ("No available memory for the cache blocks. Try increasing", "out of memory; raise --gpus"),
        ("Model does not support EAGLE3 interface", "use --engine transformers"),
    ],
)
def test_a_failure_that_would_only_come_again_has_its_own_fix(message, told):
    assert told in _explained(ValueError(message))


@pytest.mark.slow
def test_a_mistyped_argument_is_named_and_no_module_comes_from_the_working_folder(start, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/socket.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("sys.path", [folder for folder in sys.path if folder])
    with pytest.raises(DFlashError, match=r"unexpected keyword argument 'enforce_eagre'.*check any --engine-args"):
        start(1, enforce_eagre=True)


@pytest.mark.parametrize(("visible", "expected"), [(None, "2,3"), ("7,6, GPU-a,4", "GPU-a,4")])
def test_a_rank_sees_only_its_workers_gpus(visible, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    variables = rank_variables(1, [torch.device("cuda:2"), torch.device("cuda:3")], port=1)
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["LOCAL_RANK"]) == (expected, "1")
