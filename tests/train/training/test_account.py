"""The account of a run and the metrics of its use of a device, against real steps."""

import json
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from dflash_train.data.batches import Batches
from dflash_train.drafter.flops import row_flops
from dflash_train.training.account import account
from dflash_train.training.resolve import drafter_config
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, arguments, read_lines, resolved, train

CPU = torch.device("cpu")
WIDE = {"intermediate_size": 2048, "num_heads": 2}
CASES = [
    {},
    {"optimizer": "muon", "rows_per_step": 2, "precision": "bfloat16"},
    {"drafter": "dspark", "teacher": "exact"},
    {"drafter": "dflash2", "train_vocab": 150},
]


def counted_batches(store, settings):
    config = drafter_config(settings, store.manifest.target)
    return Batches(store, settings, count_flops=partial(row_flops, config=config))


def allocators_peak(work):
    """Bytes, as the CPU's allocator reports them to the profiler."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    return torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]).cumsum(0).max()


@pytest.mark.parametrize("changes", CASES)
def test_traced_flops_and_memory_are_those_of_a_real_step(store, changes):
    settings = resolved(store, prefetch=0, **WIDE, **changes)
    traced, rows = account(store, settings, CPU, 1), [counted_batches(store, settings).row(1, 0) for _ in range(2)]
    rows = rows[: settings.rows_per_step]

    def two_steps():
        trainer = Trainer(store, settings, CPU)
        return [trainer.step(step, rows) for step in (1, 2)]

    assert traced.peak_memory_bytes == pytest.approx(allocators_peak(two_steps).item(), rel=0.1)
    trainer = Trainer(store, settings, CPU)
    assert traced.parameters == sum(each.numel() for each in trainer.drafter.parameters())
    with FlopCounterMode(display=False) as counter:
        needed = trainer.step(1, rows).flops
    assert traced.flops_per_step == pytest.approx(counter.get_total_flops(), rel=0.01)
    if settings.optimizer == "adamw":  # MFU counts what is needed, and plain attention also computes masked scores
        assert needed == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_the_27b_recipe_is_accounted_for_without_a_gpu_or_its_memory(store, monkeypatch):
    large = {"width": 5120, "intermediate_size": 17408, "vocab_size": 248320, "tied_head": False}
    monkeypatch.setattr(store.manifest, "target", store.manifest.target.model_copy(update=large))
    monkeypatch.setattr(store, "spread", lambda layers: (torch.ones(len(layers), 5120),) * 2)
    monkeypatch.setattr(store, "token_counts", lambda: torch.zeros(248320, dtype=torch.long))
    shape = dict.fromkeys(SMALL_DRAFTER) | {"optimizer": "muon", "control": True}  # whose states need no wide store
    alone, node, lean = (
        account(store, resolved(store, fsdp=fsdp, **shape), torch.device("cuda"), workers)
        for workers, fsdp in ((1, False), (8, False), (8, True))
    )
    assert alone.parameters == 1_730_213_120 - 2 * 5120**2  # the published drafter's, with three anchor layers for five
    assert 80e9 > alone.peak_memory_bytes > node.peak_memory_bytes > lean.peak_memory_bytes > 15e9


def test_a_dry_run_writes_nothing_and_a_run_begins_with_its_lines_and_bears_them_out(store, tmp_path):
    flags = SMALL_DRAFTER | {"store": store.path, "out": tmp_path / "r", "epochs": 2, "device": "cpu", "log_every": 1}
    planned, lines = train.json("run", dry_run=True, **flags), train("run", dry_run=True, **flags)
    assert train.json("run", dry_run=True, **flags | {"device": "cuda", "workers": 8})["workers"] == 8
    assert not (tmp_path / "r").exists()
    assert CliRunner().invoke(train.app, arguments("run", **flags)).stderr.startswith(lines)

    logged, tokens = (
        read_lines(tmp_path / "r/metrics.jsonl"),
        sum(len(each.tokens) for each in store.documents("train")),
    )
    assert (planned["steps"], planned["tokens_per_epoch"]) == (len(logged), tokens)
    first_epoch = logged[planned["steps_per_epoch"] - 1]
    assert (first_epoch["epoch"], first_epoch["tokens_seen"]) == (1, tokens)
    assert (logged[-1]["epoch"], logged[-1]["tokens_seen"]) == (2, 2 * tokens)
    read = torch.tensor([line["tokens_per_second"] * line["seconds"] for line in logged]).round().cumsum(0)
    assert [line["tokens_seen"] for line in logged] == read.tolist()
    assert all(line["mfu"] > 0 and line["peak_memory_bytes"] > planned["peak_memory_bytes"] for line in logged)


def test_mfu_is_the_needed_flops_over_the_time_and_the_peak_rate(store, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_train.training.metrics.peak_flops", lambda device, dtype: 1e9)
    train("run", store=store.path, out=tmp_path, steps=3, device="cpu", **SMALL_DRAFTER)
    line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    flops = sum(counted_batches(store, resolved(store))(step)[0].flops for step in (2, 3))
    assert line["mfu"] == pytest.approx(flops / line["seconds"] / 1e9)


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
