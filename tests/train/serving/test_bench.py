"""`bench` against a stand-in for each engine. test_llama_cpp.py and tests/vllm have real ones."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time

import gguf
import psutil
import pytest
from safetensors.torch import load_file

from dflash_shared import open_store
from dflash_train.evaluation.speed_up import read_costs
from dflash_train.serving import bench
from support.helpers import ROOT, SMALL_DRAFTER, arguments, extract, read_lines, train


class StandIn:
    def __init__(self, folder, store):
        self.folder = folder
        self.store = store
        (folder / "any.gguf").write_bytes(b"GGUF")

    def flags(self, engine="vllm", **changes):
        program = self.folder / "the engine"
        program.write_text(f'#!/bin/sh\nexec {sys.executable} -S {ROOT}/tests/support/stand_in_engine.py {engine} "$@"')
        program.chmod(0o755)
        flags = {"store": self.store.path, "engine": engine, "engine_path": "./the engine"}
        if engine == "llama.cpp":
            flags |= {"model": "any.gguf", "engine_drafter": self.converted()}
        flags |= {"rounds": 1, "concurrency": 1, "prompts": 4} | changes
        return {name: value for name, value in flags.items() if value is not None}

    def converted(self):
        """Write the tensors of the export that `bench` compares."""
        weights = load_file(self.folder / "drafter/model.safetensors")
        writer = gguf.GGUFWriter(self.folder / "drafter.gguf", "dflash")
        writer.add_tensor("output_norm.weight", weights["norm.weight"].float().numpy())
        writer.add_tensor("fc.weight", weights["fc.weight"].half().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return "drafter.gguf"

    def entries(self, key):
        journal = self.folder / "journal"
        return [entry[key] for entry in read_lines(journal) if key in entry] if journal.exists() else []

    def assert_stopped(self):
        def lives(pid):
            try:
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        pids = [pid for start in self.entries("pids") for pid in start]
        assert pids
        wait_until(lambda: not any(map(lives, pids)))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def stand_in(tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return StandIn(tmp_path, store)


@pytest.fixture(scope="module")
def servable_run(store, tmp_path_factory):
    out = tmp_path_factory.mktemp("servable") / "run"
    train("run", store=store.path, out=out, steps=1, **SMALL_DRAFTER | {"head_dim": 32})
    return out


@pytest.fixture
def drafter(servable_run, stand_in):
    train("export", servable_run, out="drafter")
    return "drafter"


def longest_answer(document):
    runs = "".join(map(str, document.loss_mask.int().tolist()))
    longest = max(runs.split("0"), key=len)
    return document.tokens[: runs.index(longest)].tolist(), len(longest)


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm", "sglang"])
def test_each_row_is_timed_on_the_held_out_prompts_and_its_acceptance_is_counted(stand_in, drafter, store, engine):
    result = train.json("bench", drafter, **stand_in.flags(engine, concurrency="1,3", prompts=len(store.index("val"))))
    held_out = [longest_answer(document) for document in store.documents("val")]
    sent = {(tuple(each["prompt"]), each["max_tokens"]) for each in stand_in.entries("request")}
    assert sent == {(tuple(prompt), count) for prompt, answer in held_out for count in (1, answer)}
    assert {each["temperature"] for each in stand_in.entries("request")} == {0}

    rows = [("none", 0), ("dflash", 1), ("dflash", 2), ("dflash", 3), ("ngram", 3)]
    assert [(row["method"], row["speculative_tokens"]) for row in result["results"]] == 2 * rows
    two_a_step = sum(answer - 1 for _, answer in held_out) / sum(answer // 2 for _, answer in held_out)
    for row in result["results"]:
        assert row["acceptance_length"] == pytest.approx(1 if row["method"] == "none" else two_a_step)
        assert row["interval"][0] <= row["speed_up"] <= row["interval"][1] and not row["different_outputs"]
    for best, concurrency in zip(result["best"], (1, 3), strict=True):
        own = [row["speed_up"] for row in result["results"] if row["concurrency"] == concurrency]
        assert (best["concurrency"], best["speed_up"]) == (concurrency, max(own))
    assert [row.speed_up for row in read_costs("drafter/costs.json").results] == [
        row["speed_up"] for row in result["results"]
    ]
    assert str(stand_in.folder) not in (stand_in.folder / "drafter/costs.json").read_text()
    assert not list(stand_in.folder.glob("dflash-bench-*"))
    stand_in.assert_stopped()


@pytest.mark.slow
def test_rounds_alternate_and_outputs_that_differ_are_counted(stand_in, drafter, store, monkeypatch):
    monkeypatch.setenv("FAULT", "differ:ngram")
    flags = stand_in.flags(rounds=2, speculative_tokens=2, prompts=len(store.index("val")), engine_args="--a 'b c'")
    *others, ngram = train.json("bench", drafter, **flags)["results"]
    odd = sum(len(longest_answer(document)[0]) % 2 for document in store.documents("val"))
    assert ngram["different_outputs"] == odd > 0 and not any(row["different_outputs"] for row in others)
    starts = [words[:-4] for words in stand_in.entries("arguments")]
    assert len(starts) == 6 and starts == starts[::-1] and starts[0] != starts[1] != starts[2]
    assert all(words[-2:] == ["--a", "b c"] and "--trust-remote-code" not in words for words in starts)


@pytest.mark.slow
def test_a_target_with_an_mtp_head_gets_rows_for_it(stand_in, drafter, store, monkeypatch):
    with_head = open_store(store.path)
    with_head.manifest.target_config = {"text_config": {"mtp_num_hidden_layers": 1}}
    monkeypatch.setattr(bench, "open_planned", lambda _: with_head)
    results = train.json("bench", drafter, **stand_in.flags(speculative_tokens=1))["results"]
    assert [row["speculative_tokens"] for row in results if row["method"] == "mtp"] == [1, 3]
    assert '{"method": "mtp", "num_speculative_tokens": 3}' in stand_in.entries("arguments")[-1]


@pytest.mark.slow
def test_the_card_gets_the_speed_of_its_own_weights_and_no_others(stand_in, servable_run, store):
    train("run", store=store.path, out="run", steps=1, **SMALL_DRAFTER | {"head_dim": 32, "seed": 1})
    train("bench", "run", **stand_in.flags(speculative_tokens=2))
    (row,) = [row for row in read_costs("run/costs.json").results if row.shape]
    (stand_in.folder / "run/costs.json").rename("kept.json")
    train("export", "run", out="drafter")
    (stand_in.folder / "kept.json").rename("run/costs.json")
    train("export", "run", out="drafter")
    card = stand_in.folder / "drafter/README.md"
    assert f"{row.speed_up:.2f}" in card.read_text() and '"num_speculative_tokens": 2}' in card.read_text()
    assert "--spec-draft-n-max 3" in card.read_text()  # which was not measured

    card.write_text(card.read_text() + "A line of the user's.\n")
    train("bench", "drafter", **stand_in.flags("llama.cpp", speculative_tokens=1))
    assert "--spec-draft-n-max 1" in card.read_text() and card.read_text().endswith("A line of the user's.\n")
    assert "a drafter in F16" in card.read_text()
    assert card.read_text().count("## Speed") == card.read_text().count("Measured by") == 1

    train("export", servable_run, out="drafter", overwrite=True)
    assert "Measured by" not in card.read_text()
    assert "another drafter" in train.refusal("export", servable_run, out="other", costs="run/costs.json")


@pytest.mark.slow
def test_untrained_shapes_are_timed_from_a_store_that_is_only_planned(stand_in, store_flags, learned, own_answers):
    extract("run", store="planned", plan_only=True, **store_flags | {"val_fraction": 0})
    text = train("bench", **stand_in.flags(store="planned", block_size="2,4", num_draft_layers="1,3"))
    assert "to break even" in text and "Until a drafter is trained" in text
    untrained = [row for row in read_costs("costs.json").results if row.method == "untrained"]
    assert [(row.shape.num_draft_layers, row.speculative_tokens) for row in untrained] == [
        (1, 1), (1, 3), (3, 1), (3, 3)
    ]  # fmt: skip
    assert len(train.json("eval", learned, store=own_answers.path, costs="costs.json")["predicted"]) == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("start:dflash", "would not start with dflash at 1 speculative tokens (ValueError: the head size is wrong)"),
        ("crash:dflash", "(RuntimeError: CUDA out of memory)"),
        ("mute:dflash", "was not ready"),
        ("hang:dflash", "timed out"),
        ("idle:dflash", "drafted nothing"),
    ],
)
@pytest.mark.slow
def test_an_engine_that_fails_gets_one_sentence_and_is_stopped(stand_in, drafter, fault, cause, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    timeout = 5 if fault[:4] in ("mute", "hang") else None
    assert cause in train.refusal("bench", drafter, **stand_in.flags(timeout=timeout))
    assert not (stand_in.folder / "drafter/costs.json").exists()
    stand_in.assert_stopped()


@pytest.mark.slow
def test_a_baseline_that_drafts_is_refused(stand_in, drafter):
    assert "drafts by itself" in train.refusal("bench", drafter, **stand_in.flags(engine_args="--spec-default"))


@pytest.mark.slow
def test_a_gguf_file_of_another_export_is_refused(stand_in, drafter, servable_run, store):
    flags = stand_in.flags("llama.cpp")
    train("export", servable_run, out="small", draft_vocab=32, engine="llama.cpp")
    train("run", store=store.path, out="other", steps=3, lr=0.1, **SMALL_DRAFTER)
    for other in ("small", "other"):
        assert f"is not a conversion of {other}" in train.refusal("bench", other, **flags)
    assert "an export of its own" in train.refusal("bench", "small", **stand_in.flags())


@pytest.mark.slow
def test_a_prompt_that_is_sent_again_counts_once_and_an_earlier_file_is_kept(stand_in, drafter, store):
    flags = stand_in.flags(speculative_tokens=1, prompts=30)
    train("bench", drafter, **flags)
    earlier = (stand_in.folder / "drafter/costs.json").read_text()
    assert {row["prompts"] for row in train.json("bench", drafter, **flags)["results"]} == {len(store.index("val"))}
    assert [file.read_text() for file in stand_in.folder.glob("drafter/costs-*.json")] == [earlier]


@pytest.mark.slow
def test_an_alternative_that_fails_costs_only_its_row(stand_in, drafter, monkeypatch):
    monkeypatch.setenv("FAULT", "start:ngram")
    assert "a method is left out" in train.notes("bench", drafter, **stand_in.flags(speculative_tokens=1, rounds=2))
    assert [row.method for row in read_costs("drafter/costs.json").results] == ["none", "dflash"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_the_engine_ends_with_the_command(stand_in, drafter, ending):
    program = "import signal; signal.signal(2, signal.default_int_handler); from dflash_train.cli import app; app()"
    command = [sys.executable, "-c", program, *arguments("bench", drafter, **stand_in.flags())]
    with subprocess.Popen(command, env=os.environ | {"FAULT": "hang:"}) as process:
        wait_until(lambda: stand_in.entries("request"))
        process.send_signal(ending)
        assert process.wait(60)
    stand_in.assert_stopped()
    assert ending == signal.SIGKILL or not list(stand_in.folder.glob("dflash-bench-*"))


def test_an_engine_that_will_not_start_is_told_which_release_it_should_be(stand_in, drafter, monkeypatch):
    monkeypatch.setenv("FAULT", "start:dflash")
    assert "check that it is vLLM 0.36 or later" in train.refusal("bench", drafter, **stand_in.flags())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"engine_path": "absent"}, "there is no program absent; install vLLM 0.36"),
        ({"engine_path": "true"}, "prints no version"),
        ({"engine_path": "false"}, "prints no version of vllm ("),
        ({"engine_args": "'open"}, "cannot be split"),
        ({"engine_args": "--speculative_config={}"}, "`bench` sets for each method"),
        ({"engine": "llama.cpp", "engine_drafter": "any.gguf"}, "any.gguf is damaged"),
        ({"speculative_tokens": 4}, "more than the 3"),
        ({"block_size": 4}, "no effect with a drafter"),
        ({"out": "absent/costs.json"}, "cannot be written"),
        ({"out": "drafter"}, "cannot be written"),
        ({"out": "drafter/config.json"}, "is not a costs file"),
        ({"engine": "llama.cpp", "model": None}, "needs the target as a GGUF file"),
        ({"engine": "llama.cpp", "engine_drafter": "drafter"}, "needs the exported drafter as a GGUF file"),
    ],
)
def test_bad_input_is_refused_before_an_engine_starts(stand_in, drafter, changes, cause):
    assert cause in train.refusal("bench", drafter, **stand_in.flags(**changes))
    assert not stand_in.entries("pids")


@pytest.mark.slow
def test_a_store_never_gives_the_engine_a_flag_and_a_remote_one_no_model(stand_in, drafter, store, monkeypatch):
    named = open_store(store.path)
    monkeypatch.setattr(bench, "open_planned", lambda _: named)
    assert "give --model" in train.refusal("bench", drafter, **stand_in.flags(store="s3://bucket/store"))
    for field in ("revision", "model"):
        setattr(named.manifest.target, field, "--trust-remote-code")
        assert "like a flag" in train.refusal("bench", drafter, **stand_in.flags())
    train("bench", drafter, **stand_in.flags(store="s3://bucket/store", model="mine", speculative_tokens=1))
    assert all(words[:2] == ["serve", "mine"] and "--revision" not in words for words in stand_in.entries("arguments"))


@pytest.mark.parametrize(
    ("facts", "refused", "cause", "fix"),
    [
        ({"remote_code": True}, {}, "needs code of its own", {"engine_args": "--trust-remote-code", "model": "a/b"}),
        ({}, {"engine_args": "--trust-remote-code"}, "does not choose whose code runs", {"model": "a/b"}),
        ({"base_model": "a/base"}, {}, "is a PEFT adapter", {"model": "merged"}),
        ({"base_model": "a/base"}, {"model": "a/base"}, "is a PEFT adapter", {"model": "merged"}),
    ],
)
@pytest.mark.slow
def test_own_code_and_a_merged_model_are_the_users_to_give(
    stand_in, drafter, store, facts, refused, cause, fix, monkeypatch
):
    named = open_store(store.path)
    named.manifest.target = named.manifest.target.model_copy(update=facts)
    monkeypatch.setattr(bench, "open_planned", lambda _: named)
    assert cause in train.refusal("bench", drafter, **stand_in.flags(**refused))
    assert not stand_in.entries("pids")
    train("bench", drafter, **stand_in.flags(speculative_tokens=1, **fix))
    assert all(set(fix.values()) <= set(words) for words in stand_in.entries("arguments"))


def test_an_unlisted_target_is_tried_since_the_engine_may_be_newer(stand_in, servable_run, monkeypatch):
    monkeypatch.setattr("dflash_shared.engines.Family.is_listed", lambda *_: False)
    notes = []
    monkeypatch.setattr(bench, "note", notes.append)
    train("bench", servable_run, **stand_in.flags(speculative_tokens=1, out="costs.json"))
    assert "vllm may not start" in notes[0]


@pytest.mark.parametrize("drafter_wins", [True, False])
@pytest.mark.slow
def test_the_advice_is_the_fastest_row_and_its_command(stand_in, servable_run, drafter_wins, monkeypatch):
    measure = bench.measure

    def with_known_speeds(*given):
        results, shares = measure(*given)
        for row in results:
            wins = drafter_wins and (row.method, row.speculative_tokens, row.concurrency) == ("dflash", 2, 1)
            row.speed_up = 1.0 if row.method == "none" else 1.5 if wins else 0.8
            row.interval = (row.speed_up - 0.1, row.speed_up + 0.1)
        return results, shares

    monkeypatch.setattr(bench, "measure", with_known_speeds)
    text = train("bench", servable_run, **stand_in.flags(concurrency="1,2", out="costs.json"))
    assert "At concurrency 2, decoding without a drafter is fastest" in text
    assert f"does not pay at concurrency {2 if drafter_wins else 1}" in text
    verdict, command = text.split("At concurrency 1, ")[1].splitlines()[:2]
    assert ("dflash with 2 speculative tokens is fastest, at 1.50 times" in verdict) == drafter_wins
    if drafter_wins:
        words = shlex.split(command)
        assert words[:6] == ["dflash-train", "export", str(servable_run), "--out", "drafter", "&&"]
        assert words[-4:-2] == ["--max-num-seqs", "1"]
        assert json.loads(words[-1]) == {"method": "dflash", "model": "drafter", "num_speculative_tokens": 2}


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm"])
@pytest.mark.slow
def test_bench_puts_no_file_name_path_or_argument_in_an_export(stand_in, drafter, engine, monkeypatch):
    if engine == "vllm":
        monkeypatch.setenv("VERSION", "1.2.3 from /secret/build")
    writer = gguf.GGUFWriter(stand_in.folder / "secret.gguf", "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    flags = stand_in.flags(engine, model="secret.gguf", engine_args="--key secret", speculative_tokens=1)
    result = train.json("bench", drafter, **flags)
    assert result["model"] == "a local llama model" + " in Q4_K_M" * (engine == "llama.cpp")
    assert result["engine_version"] == "1.2.3" + " (build 7)" * (engine == "llama.cpp")
    for file in (stand_in.folder / drafter).iterdir():
        assert b"secret" not in file.read_bytes() and bytes(stand_in.folder) not in file.read_bytes()
