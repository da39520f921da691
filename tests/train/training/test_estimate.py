"""The cost estimate of a run, against real steps."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from dflash_train.data.batches import Batches
from dflash_train.training.estimate import estimate
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, WIDTH, arguments, read_lines, resolved, train

CPU = torch.device("cpu")
WIDE = {"intermediate_size": 2048, "num_heads": 2}
CASES = [
    {},
    {"optimizer": "muon", "rows_per_step": 2, "precision": "bfloat16"},
    {"drafter": "dspark", "teacher": "exact"},
    {"drafter": "dflash2", "train_vocab": 150},
    {"drafter": "lilicorr", "convolutions": True},
    {"drafter": "dspine"},
]


def allocators_peak(work):
    """Bytes, as the CPU's allocator reports them to the profiler."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events])
    return changes.cumsum(0).max()


@pytest.mark.parametrize("changes", CASES)
@pytest.mark.slow
def test_traced_flops_and_memory_are_those_of_a_real_step(store, changes):
    settings = resolved(store, prefetch=0, **WIDE, **changes)
    traced = estimate(store, settings, CPU, 1)
    rows = [Batches(store, settings).sequence(1, 0) for _ in range(settings.rows_per_step)]

    def two_steps():
        trainer = Trainer(store, settings, CPU)
        return [trainer.step(step, rows) for step in (1, 2)]

    assert traced["peak_memory_bytes"] == pytest.approx(allocators_peak(two_steps).item(), rel=0.1)
    trainer = Trainer(store, settings, CPU)
    assert traced["parameters"] == sum(parameter.numel() for parameter in trainer.drafter.parameters())
    with FlopCounterMode(display=False) as counter:
        blocks = trainer.step(1, rows).labelled[1]
    assert traced["flops_per_step"] == pytest.approx(counter.get_total_flops(), rel=0.01)
    if settings.optimizer == "adamw":  # MFU leaves out Muon's matmuls
        assert blocks * traced["flops_per_block"] == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.slow
def test_the_27b_recipe_is_estimated_without_a_gpu_or_its_memory(store, monkeypatch):
    large = {"width": 5120, "intermediate_size": 17408, "vocab_size": 248320, "tied_head": False}
    monkeypatch.setattr(store.manifest, "target", store.manifest.target.model_copy(update=large))
    monkeypatch.setattr(store, "mean_and_std", lambda layers: (torch.ones(len(layers), 5120),) * 2)
    monkeypatch.setattr(store, "token_counts", lambda: torch.zeros(248320, dtype=torch.long))
    shape = dict.fromkeys(SMALL_DRAFTER) | {"optimizer": "muon", "control": True}  # whose states need no wide store
    gpu = torch.device("cuda")
    alone = estimate(store, resolved(store, **shape), gpu, 1)
    node = estimate(store, resolved(store, **shape), gpu, 8)
    lean = estimate(store, resolved(store, fsdp=True, **shape), gpu, 8)
    assert (
        alone["parameters"] == 1_730_213_120 - 2 * 5120**2
    )  # the published drafter's, with three anchor layers for five
    assert 80e9 > alone["peak_memory_bytes"] > node["peak_memory_bytes"] > lean["peak_memory_bytes"] > 15e9


@pytest.mark.slow
def test_the_read_rate_follows_the_bytes_that_are_read_and_the_speed_of_the_devices(own_answers, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that it plans for H100s
    flags = SMALL_DRAFTER | {
        "store": own_answers.path,
        "out": "unused",
        "dry_run": True,
        "device": "cuda",
        "loss": "ce",
    }
    planned = train.json("run", rows_per_step=1, **flags)
    stored = planned["tokens_per_epoch"] * len(own_answers.layers) * (WIDTH // 2 + 2)  # int4, and a gain of 2 bytes
    assert planned["read_bytes_per_step"] * planned["steps_per_epoch"] == pytest.approx(stored, rel=0.001)
    seconds = planned["read_bytes_per_step"] / planned["read_bytes_per_second"]
    assert 0.4 < planned["flops_per_step"] / seconds / 989e12 < 0.7

    node = train.json("run", rows_per_step=8, workers=8, **flags)["read_bytes_per_second"]
    assert node == pytest.approx(8 * planned["read_bytes_per_second"], rel=0.01)
    assert train.json("run", rows_per_step=8, workers=8, precision="float8", **flags)["read_bytes_per_second"] > node


def test_a_dry_run_writes_nothing_and_a_run_begins_with_its_lines_and_bears_them_out(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "out": tmp_path / "r", "epochs": 2, "device": "cpu", "log_every": 1}
    planned = train.json("run", dry_run=True, **flags)
    lines = train("run", dry_run=True, **flags)
    assert f"{planned['parameters']:,} parameters" in lines
    assert train.json("run", dry_run=True, **flags | {"device": "cuda", "workers": 8})["workers"] == 8
    assert not (tmp_path / "r").exists()
    assert CliRunner().invoke(train.app, arguments("run", **flags)).stderr.startswith(lines)

    logged = read_lines(tmp_path / "r/metrics.jsonl")
    tokens = sum(len(document.tokens) for document in store.documents("train"))
    assert (planned["steps"], planned["tokens_per_epoch"]) == (len(logged), tokens)
    first_epoch = logged[planned["steps_per_epoch"] - 1]
    assert (first_epoch["epoch"], first_epoch["tokens_seen"]) == (1, tokens)
    assert (logged[-1]["epoch"], logged[-1]["tokens_seen"]) == (2, 2 * tokens)
    read = torch.tensor([line["tokens_per_second"] * line["seconds"] for line in logged]).round().cumsum(0)
    assert [line["tokens_seen"] for line in logged] == read.tolist()
    assert all(line["mfu"] > 0 and line["peak_memory_bytes"] > planned["peak_memory_bytes"] for line in logged)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"json": True}, "--json is for --dry-run"),
        ({"dry_run": True, "device": "cuda:abc"}, "--device cuda:abc cannot be used"),
        ({"dry_run": True, "device": "cuda:0", "workers": 8}, "cannot share --device cuda:0"),
    ],
)
def test_a_dry_runs_flags_are_checked(store, tmp_path, flags, words):
    assert words in train.refusal("run", store=store.path, out=tmp_path / "r", **flags)
