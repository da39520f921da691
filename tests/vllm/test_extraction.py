"""`dflash-extract run --engine vllm` in a real vLLM, against the target's own forward pass in transformers.

The commands run under VLLM_PYTHON, whose environment must have this package installed. Each start of an engine takes
most of a minute on a CPU, so a test checks all that it can with one.
"""

import glob
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_shared import open_store
from support.forward import CPU, own_forward_pass
from support.fp8_models import make_fp8_target, state_error
from support.helpers import (
    ROOT,
    SMALL_DRAFTER,
    arguments,
    branching_rows,
    extract,
    load_target,
    make_target,
    read_lines,
    snapshot,
    token_rows,
    train,
    write_rows,
)
from support.pictures import VLLM_SIZES, Reference, assert_own_states, make_vision_target, picture, row
from support.vllm_server import ENVIRONMENT, NEEDS_VLLM, ON_CPU, PYTHON, VERSION, interpreted_triton

pytestmark = [*NEEDS_VLLM, pytest.mark.slow]
WIDER = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "tokenizer": False}  # for vLLM's kernels
# Batches are shorter than the longest document, so that its prefill takes several steps.
FLAGS = {"engine": "vllm", "dtype": "float32", "no_compile": True, "batch_tokens": 128, "workers": 1}
FLAGS |= {"codec": "bf16", "layers": "1,2,4", "top_k": 8, "shard_tokens": 512, "val_fraction": 0.1}
SOURCES = os.pathsep.join(str(ROOT / folder) for folder in ("shared", "extract", "train"))
SHARED_MEMORY = "/dev/shm/psm_*"  # as Python names it
CPU_ALL_REDUCE = "/dev/shm/-tp:*-cpushm_*"
COMMAND = "from dflash_extract.cli import app; app()"
# Makes vLLM count layers as this package does, which is the mistake that must not reach a store.
MISCOUNTING = f"""
from dflash_extract.engines.vllm import runner
right = runner.llm_arguments
runner.llm_arguments = lambda pretrained, layers, *rest: right(pretrained, [n - 1 for n in layers], *rest)
{COMMAND}
"""
# The command asks for GPUs to spread a target over. Where there are not two, its ranks share the CPU.
TWO_RANKS = f"""
import torch
from dflash_extract.engines import startup
if torch.cuda.device_count() < 2:
    startup.engine_devices = lambda *_, **__: [["cpu", "cpu"]]
{COMMAND}
"""
FIRST_LAYER = """
import sys, torch
from dflash_extract.settings import ModelSettings
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.vllm.runner import run_first_layer
pretrained = PretrainedTarget(ModelSettings(model=sys.argv[1]), engine="vllm")
print(run_first_layer(pretrained, torch.device("cpu"), torch.arange(20, 33))[0].tolist())
"""


@contextmanager
def started(*words, program=COMMAND, environment=None, **flags):
    variables = os.environ | ENVIRONMENT | {"PYTHONPATH": SOURCES} | (environment or {})
    command = [PYTHON, "-c", program, *arguments(*words, **flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def facts_of(*words, **flags):
    """Run a command that must succeed, and print nothing but its JSON on standard output."""
    with started(*words, json=True, **flags) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


def error_of(process):
    _, errors = process.communicate()
    assert process.returncode == 1 and "Traceback" not in errors, errors
    return errors.splitlines()[-1]


def assert_close_to_forward_pass(store, model, slack=0.01):
    """Each state is within `slack` of its length, and the teacher is the target's within five times that, in nats."""
    embedding, head = store.embedding_and_lm_head(CPU, torch.float32)
    documents = list(store.documents())
    assert documents
    for document in documents:
        own = own_forward_pass(model, document.tokens, store.layers)
        torch.testing.assert_close(embedding(document.tokens), own.embedding)
        assert ((document.hidden - own.hidden).norm(dim=-1) <= slack * own.hidden.norm(dim=-1)).all()

        taught = document.loss_mask[1:]
        logprobs = own.logits[:-1][taught].log_softmax(1)
        ids = document.teacher_ids[:-1][taught].long()
        stored = document.teacher_logprobs[:-1][taught][:, :-1].float()
        for expected in (logprobs.gather(1, ids), logprobs.topk(ids.shape[1]).values):
            torch.testing.assert_close(stored, expected, rtol=0, atol=5 * slack)
    torch.testing.assert_close(head.weight, model.lm_head.weight)


@pytest.fixture(autouse=True)
def without_cpu_all_reduce_files():
    """Two ranks on a CPU, which only these tests start, leave files with fixed names that would stop the next pair."""
    before = set(glob.glob(CPU_ALL_REDUCE))
    yield
    for file in set(glob.glob(CPU_ALL_REDUCE)) - before:
        os.unlink(file)


@pytest.fixture(scope="module")
def flags(shared):
    longest = {"input_ids": [4 + n % 251 for n in range(512)], "loss_mask": [0] * 12 + [1] * 500}  # the target's limit
    data = write_rows(shared / "vllm.jsonl", [longest, *token_rows(1500)])
    return FLAGS | {"model": make_target(shared / "wider", **WIDER), "data": data}


@pytest.fixture(scope="module")
def few_rows(shared):
    return write_rows(shared / "few.jsonl", token_rows(60, seed=1))


@pytest.fixture(scope="module")
def intact(shared, flags):
    """A store that was made in one go."""
    facts_of("run", store=shared / "vllm_store", **flags)
    return shared / "vllm_store"


def test_the_store_is_the_targets_own_and_trains_a_drafter(intact, flags, tmp_path):
    assert_close_to_forward_pass(open_store(intact), load_target(flags["model"]))
    kernels = extract.json("info", intact)["kernels"]
    assert kernels == {"engine": "vllm", "engine_version": VERSION, "quantisation": "none"}
    assert extract.json("verify", intact, model=flags["model"], engine="transformers")["ok"]
    train("run", store=intact, out=tmp_path / "run", steps=2, **SMALL_DRAFTER | {"token_budget": 512})

    other_engine = {name: value for name, value in flags.items() if name != "engine"}
    assert "was made with --engine vllm (now transformers)" in extract.refusal("run", store=intact, **other_engine)


def test_a_shared_prefix_is_stored_once(flags, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", branching_rows(40))
    facts = facts_of("run", store=tmp_path / "s", **flags | {"data": data})
    assert facts["stored_tokens"] < 0.8 * facts["tokens"]
    assert_close_to_forward_pass(open_store(tmp_path / "s"), load_target(flags["model"]))


def test_two_workers_append_with_the_stores_engine_and_verify_uses_it(intact, flags, few_rows, tmp_path):
    store = shutil.copytree(intact, tmp_path / "s")
    shares = {"workers": 2, "engine_args": '{"gpu_memory_utilization": 0.3}'}
    if torch.cuda.device_count() == 1:
        shares["device"] = "cuda:0"
    facts = facts_of("run", store=store, model=flags["model"], data=few_rows, append=True, no_compile=True, **shares)
    assert facts["parts"] == 2 and facts["kernels"]["engine"] == "vllm"
    with started("verify", store, model=flags["model"], sample=200) as process:
        _, errors = process.communicate()
    assert process.returncode == 0 and "starting vLLM" in errors, errors


def test_a_miscounted_layer_is_refused_before_anything_is_stored(flags, tmp_path):
    with started("run", program=MISCOUNTING, store=tmp_path / "s", **flags) as process:
        assert "would not hold the layers asked for" in error_of(process)
    assert not list(tmp_path.glob("s/commits/*"))


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_experts_over_two_ranks(few_rows, tmp_path):
    model = make_target(tmp_path / "m", "qwen3_moe", moe_intermediate_size=64, **WIDER)
    facts_of("run", program=TWO_RANKS, model=model, data=few_rows, store=tmp_path / "s", gpus_per_worker=2, **FLAGS)
    assert_close_to_forward_pass(open_store(tmp_path / "s"), load_target(model))


@pytest.mark.skipif(not ON_CPU, reason="on a GPU, the other tests use it")
def test_the_second_model_runner(flags, few_rows, tmp_path):
    environment = interpreted_triton(tmp_path / "triton")
    environment["PYTHONPATH"] += os.pathsep + SOURCES
    data = write_rows(tmp_path / "d.jsonl", read_lines(few_rows)[:12])
    chunked = flags | {"data": data, "batch_tokens": 24, "engine_args": '{"max_num_seqs": 4}'}
    facts_of("run", environment=environment, store=tmp_path / "s", **chunked)
    assert_close_to_forward_pass(open_store(tmp_path / "s"), load_target(flags["model"]))


def test_gated_deltanet_carries_its_state_across_steps_and_not_across_documents(few_rows, tmp_path):
    sizes = WIDER | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.02}
    model = load_target(make_target(tmp_path / "m", "qwen3_5_text", **sizes))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4.0)  # it forgets slowly, so that a leak would reach far
    model.save_pretrained(tmp_path / "m")
    long_row = {"input_ids": list(range(4, 260)), "loss_mask": [0] * 6 + [1] * 250}
    data = write_rows(tmp_path / "d.jsonl", [long_row, *read_lines(few_rows)[:20]])
    half = FLAGS | {"dtype": "bfloat16"}  # its CPU kernels take nothing else
    facts_of("run", model=tmp_path / "m", data=data, store=tmp_path / "s", **half)
    assert state_error(open_store(tmp_path / "s"), model) < 0.02


@pytest.mark.parametrize(("family", "dtype", "slack"), [("qwen3_vl", "float32", 0.005), ("qwen3_5", "bfloat16", 0.03)])
def test_images_give_the_targets_own_states(family, dtype, slack, tmp_path):
    """vLLM runs the processor itself, so its environment needs torchvision."""
    one, other, tall = picture(0, (48, 32)), picture(1, (48, 32)), picture(2, (32, 56))
    rows = [row([one, "What is it?"], "Shapes."), row([other, "What is it?"], "Shapes."), row("Only text.", "Yes.")]
    rows.append(row([one, tall, "Compare", other], "They differ.", ["Now?", tall], "Still."))
    model = make_vision_target(tmp_path / "m", family, **VLLM_SIZES[family])
    flags = FLAGS | {"model": model, "dtype": dtype, "layers": "0,1,3", "val_fraction": 0, "max_length": 512}
    facts_of("run", data=write_rows(tmp_path / "d.jsonl", rows), store=tmp_path / "s", **flags)
    summary = torch.max if dtype == "float32" else torch.mean  # in bfloat16 a token of text alone may be 10% off
    error = assert_own_states(tmp_path / "s", Reference(model), rows, slack, summary)
    print(f"{family}: the worst document's {summary.__name__} error is {error:.2%}")


@pytest.mark.skipif(ON_CPU, reason="vLLM's FP8 kernels need a GPU")
def test_an_fp8_target_runs_as_published_and_compiled(few_rows, tmp_path):
    model = make_fp8_target(tmp_path / "m", "qwen3")
    flags = {"engine": "vllm", "dtype": "bfloat16", "codec": "bf16", "workers": 1}
    kernels = facts_of("run", model=tmp_path / "m", data=few_rows, store=tmp_path / "s", **flags)["kernels"]
    assert (kernels["quantisation"], kernels["fp8"]) == ("fp8", "as published")
    assert state_error(open_store(tmp_path / "s"), model) < 0.1


def test_the_first_layer_of_a_compressed_tensors_target_is_dequantised(tmp_path):
    """No engine starts, but only vLLM's environment has the package for this format."""
    model = load_target(make_target(tmp_path, **WIDER))
    weights = load_file(tmp_path / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scales = weight.data.abs().amax(1, keepdim=True) / 448
            weights |= {name: (weight.data / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
            weight.data = weights[name].float() * scales
    save_file({name: each.clone() for name, each in weights.items()}, tmp_path / "model.safetensors")
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    quantisation = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    quantisation |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))

    with started(tmp_path, program=FIRST_LAYER) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    expected = own_forward_pass(model, torch.arange(20, 33), [0]).hidden[:, 0]
    torch.testing.assert_close(torch.tensor(json.loads(output.splitlines()[-1])), expected, rtol=1e-4, atol=1e-4)


def committed(store):
    return {file.name: file.read_bytes() for file in store.glob("commits/*") if not file.name.startswith(".")}


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def engine_of(process):
    """The engine's rank, once it has begun to import vLLM."""
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in child.environ() and child.cpu_times().user > 5:
                return child
    return None


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


# Who gets which signal, after how many more commits, and the error that the command must then end with.
KILLS = [
    ("worker", signal.SIGKILL, 0, None),
    ("engine", signal.SIGKILL, 4, "vLLM was killed by SIGKILL"),
    ("worker", signal.SIGKILL, 4, None),
    ("engine", signal.SIGSEGV, 4, "vLLM was killed by SIGSEGV"),
    ("worker", signal.SIGTERM, 4, None),
]


def test_five_kills_lose_no_shard_and_leave_nothing_behind(intact, flags, tmp_path):
    store = tmp_path / "s"
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = {"TMPDIR": str(scratch)}
    for victim, number, commits, error in KILLS:
        before = committed(store)
        wanted = len(before) + commits
        with started("run", store=store, environment=environment, **flags) as process:
            wait_for(lambda: engine_of(process), process)
            engine = engine_of(process)
            wait_for(lambda: len(list(store.glob("commits/*"))) >= wanted, process)  # noqa: B023
            descendants = psutil.Process(process.pid).children(recursive=True)
            (engine if victim == "engine" else process).send_signal(number)
            if error:
                assert error in error_of(process)
            assert process.wait() != 0
        while not all(map(is_gone, descendants)):  # one that stays fails the test by its time limit
            time.sleep(0.1)
        assert before.items() <= committed(store).items()
        print(f"{number.name} to the {victim}: {len(committed(store))} of {len(committed(intact))} records")

    facts_of("run", store=store, environment=environment, **flags)
    assert snapshot(store) == snapshot(intact)
    assert [file for file in scratch.rglob("*") if not file.is_dir()] == []


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_a_crash_of_one_of_two_ranks_leaves_no_socket_or_shared_memory(flags, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    before = set(glob.glob(SHARED_MEMORY))
    two = {"program": TWO_RANKS, "gpus_per_worker": 2, "environment": {"TMPDIR": str(scratch)}}
    with started("run", store=tmp_path / "s", **two, **flags) as process:
        wait_for(lambda: committed(tmp_path / "s"), process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert set(glob.glob(SHARED_MEMORY)) - before
        engine_of(process).kill()
        assert "vLLM was killed by SIGKILL" in error_of(process)
    while not all(map(is_gone, descendants)):
        time.sleep(0.1)
    assert [file for file in scratch.rglob("*") if not file.is_dir()] == []
    assert set(glob.glob(SHARED_MEMORY)) <= before
