"""vLLM serves trained drafters with the command on their card, and accepts what `eval` says that it will.

Each comparison prints a row of the table in docs/results.md.
"""

import json
import os
import random
import re
import shlex
import shutil
import string
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_train.run.folder import run_at
from support.helpers import ROOT, chat, extract, load_target, make_target, read_lines, train, write_rows
from support.pictures import VLLM_SIZES, make_vision_target, picture
from support.pictures import row as conversation
from support.vllm_server import (
    ENVIRONMENT,
    FLAGS,
    NEEDS_VLLM,
    ON_CPU,
    PYTHON,
    VERSION,
    interpreted_triton,
    vllm_serving,
)

pytestmark = NEEDS_VLLM

# vLLM's attention needs heads of 32 channels or more.
TARGET = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 4}
DRAFTER = {"block_size": 4, "num_draft_layers": 2, "head_dim": 32, "rank": 16, "sliding_window": 6}
TRAINING = {"steps": 120, "lr": 1e-2, "loss": "ce", "optimizer": "adamw", "token_budget": 512, "max_anchors": 96}
STORE = {"layers": "0,2", "codec": "bf16", "val_fraction": 0}
SLIDING_LAYERS = {"full": 0, "mixed": 1, "sliding": 2}
NEW_TOKENS = 48
TOLERANCE = 0.01
# On a GPU the card's command serves in 16 bits, whose rounding decides between tokens that are nearly level.
ROUNDING_IN_16_BITS = 1.0  # in nats; the tiny targets' logits have a standard deviation of about 6
ROUNDING = 0.0 if ON_CPU else ROUNDING_IN_16_BITS
CONCURRENCY = 10
DEMO = ROOT / os.environ.get("DEMO", "demo")
STUDY_WORK = ROOT / os.environ.get("STUDY_WORK", "bench/135M")
BEST_SCORES = sorted(STUDY_WORK.glob("recipe/scores/*/[Dd][Ss]park-seed0-*.json"), key=os.path.getmtime)


def prompts(count, seed):
    """Random letters. Some answers cross position 128, where a page of vLLM's cache ends."""
    rng = random.Random(seed)
    return [chat("".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 96)))) for _ in range(count)]


def own_store(folder, family, **sizes):
    """Make a tiny target, and return a store of its greedy answers."""
    target = make_target(folder / "target", family, **TARGET | sizes)
    model = load_target(target)
    model.lm_head.weight.data *= 8  # or its samples at temperature 1 would be noise, of which no drafter guesses any
    model.save_pretrained(target)
    data = write_rows(folder / "prompts.jsonl", prompts(128, seed=0))
    extract("generate", model=target, data=data, out=folder / "answers.jsonl", max_new_tokens=NEW_TOKENS, device="cpu")
    extract("run", model=target, data=folder / "answers.jsonl", store=folder / "store", **STORE)
    return folder / "store"


def trained_export(store, folder, kind, layers, **changes):
    shape = DRAFTER | changes | {"drafter": kind, "sliding_layers": SLIDING_LAYERS[layers]}
    train("run", store=store, out=folder / "run", device="cpu", **shape, **TRAINING)
    train("export", folder / "run", out=folder / "drafter", engine="vllm")
    return folder / "drafter"


@dataclass(frozen=True)
class Comparison:
    answers: list[dict]
    live: float  # tokens for each pass of the target
    reported: float  # by vLLM's metrics, which also count what is accepted beyond an answer's end
    replayed: float

    @property
    def agrees(self):
        return self.live == pytest.approx(self.replayed, rel=TOLERANCE)


@dataclass(frozen=True)
class Server:
    url: str
    target: str
    folder: Path

    def compare(self, name, export, rows, new_tokens=NEW_TOKENS, **flags):
        """Have the server answer the rows, and have `eval` replay the export on those answers."""
        data = write_rows(self.folder / f"{name}-prompts.jsonl", rows)
        out = self.folder / f"{name}-answers.jsonl"
        flags |= {"max_new_tokens": new_tokens, "concurrency": CONCURRENCY, "retry_seconds": 5}
        notes = extract.notes("generate", model=self.target, server=self.url, data=data, out=out, **flags)
        found = re.search(r"live acceptance length ([\d.]+) over ([\d,]+) drafts", notes)
        reported = float(found[1])
        passes = int(found[2].replace(",", ""))
        answers = [row["messages"][-1] for row in read_lines(out)]
        assert len(answers) == len(rows)
        tokens = sum(len(answer["token_ids"]) - 1 for answer in answers)  # the first comes with the prompt's pass

        store = self.folder / f"{name}-store"
        extract("run", model=self.target, data=out, store=store, like=export, codec="bf16", val_fraction=1)
        replay = train.json("eval", export, store=store)
        result = Comparison(answers, tokens / passes, reported, replay["acceptance_length"])
        print(
            f"vLLM {VERSION}, {name}, {len(rows)} prompts: live {result.live:.3f} in {passes} passes, "
            f"replayed {result.replayed:.3f} in {replay['steps']}, by vLLM's metrics {reported:.3f}"
        )
        return result


@contextmanager
def serving_by_the_card(export, folder, *cpu_flags, interpreted=False, run=None):
    card = (export / "README.md").read_text()
    command = re.search(r"### vLLM\n\n```sh\n(.*?)\n```", card, re.DOTALL)[1]
    command = command.replace("DRAFTER", str(export))
    program, action, target, *flags = shlex.split(command.replace("\\\n", ""))
    if target == "TARGET":  # a folder, which only the run names
        target = run_at(run or folder / "run").target.model
    assert (program, action) == ("vllm", "serve")
    if ON_CPU:
        flags += cpu_flags
    environment = interpreted_triton(folder / "triton") if interpreted else {}
    with vllm_serving(target, *flags, log=folder / "vllm.log", environment=environment) as url:
        yield Server(url, target, folder)


def log_probabilities(answers, target):
    """Return the target's own log-probability for each answered token, and the highest that it gave any token there."""
    model = load_target(target)
    answered = []
    highest = []
    for answer in answers:
        ids = torch.tensor(answer["prompt_token_ids"] + answer["token_ids"])
        start = len(answer["prompt_token_ids"])
        with torch.no_grad():
            rows = model(ids[None]).logits[0, start - 1 : -1].log_softmax(1)
        answered.append(rows.gather(1, ids[start:, None])[:, 0])
        highest.append(rows.amax(1))
    return torch.cat(answered), torch.cat(highest)


def assert_greedy(answers, target, rounding=ROUNDING):
    answered, highest = log_probabilities(answers, target)
    assert (highest - answered).max() <= rounding


def assert_sampled(answers, target):
    """Check that the likeliest token came as often as the target gives it. Accepting too much would favour it."""
    answered, highest = log_probabilities(answers, target)
    chances = highest.exp()
    deviation = (chances * (1 - chances)).sum().sqrt()
    assert abs((answered == highest).sum() - chances.sum()) < 4 * deviation < (1 - chances).sum()


def assert_agrees(result):
    assert 1.15 < result.replayed < 3.5  # or a fault could not show
    assert result.agrees


@pytest.fixture(scope="module")
def llama_store(tmp_path_factory):
    return own_store(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("kind", ["dflash", "dspark", "dflash2"])
@pytest.mark.parametrize("layers", SLIDING_LAYERS)
def test_the_output_is_the_targets_and_the_acceptance_length_is_evals(llama_store, kind, layers, tmp_path):
    export = trained_export(llama_store, tmp_path, kind, layers)
    interpreted = ON_CPU and (kind != "dflash" or layers == "mixed")  # these need vLLM's second model runner
    rows = prompts(10 if interpreted else 50, seed=1)
    with serving_by_the_card(export, tmp_path, interpreted=interpreted) as server:
        greedy = server.compare("greedy", export, rows)
        assert_greedy(greedy.answers, server.target)
        assert_agrees(greedy)
        if layers == "full" and kind != "dflash":
            assert_agrees_at_temperature_1(server, export, rows)


@pytest.mark.parametrize("changes", [{}, {"convolutions": True}], ids=["plain", "convolutions"])
def test_lilicorr_is_served_as_it_was_trained(llama_store, changes, tmp_path):
    export = trained_export(llama_store, tmp_path, "lilicorr", "full", rank=48, **changes)
    rows = prompts(10 if ON_CPU else 50, seed=1)
    with serving_by_the_card(export, tmp_path, interpreted=ON_CPU) as server:
        greedy = server.compare("greedy", export, rows)
        assert_greedy(greedy.answers, server.target)
        assert_agrees(greedy)
        if changes:
            assert_agrees_at_temperature_1(server, export, rows)


def assert_agrees_at_temperature_1(server, export, rows):
    """A draft is accepted where it equals the sample, so replay holds for sampled answers too."""
    sampled = server.compare("sampled", export, rows, temperature=1)
    assert_sampled(sampled.answers, server.target)
    assert_agrees(sampled)


def test_dflash_at_temperature_1(llama_store, tmp_path):
    # On a CPU, the first model runner verifies drafts at a temperature that it reads from uninitialised memory.
    export = trained_export(llama_store, tmp_path, "dflash", "full")
    with serving_by_the_card(export, tmp_path, interpreted=ON_CPU) as server:
        assert_agrees_at_temperature_1(server, export, prompts(10 if ON_CPU else 50, seed=1))


def test_yarn_is_served_as_it_was_trained(llama_store, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 32}
    export = trained_export(llama_store, tmp_path, "dflash", "full", rope_scaling=json.dumps(yarn))
    with serving_by_the_card(export, tmp_path) as server:
        greedy = server.compare("greedy", export, prompts(50, seed=1))
    assert_greedy(greedy.answers, server.target)
    assert_agrees(greedy)


def test_attention_biases_and_bidirectional_sliding_layers_are_served_as_they_were_trained(llama_store, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 32, "truncate": False}
    changes = {"no_causal_sliding": True, "rope_scaling": json.dumps(yarn)}
    start = trained_export(llama_store, tmp_path / "start", "dflash", "sliding", **changes)
    weights = load_file(start / "model.safetensors")
    torch.manual_seed(0)
    for name in [name for name in weights if re.search(r"[qkvo]_proj", name)]:
        weights[name.replace("weight", "bias")] = torch.randn(len(weights[name])).bfloat16()
    save_file(weights, start / "model.safetensors")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"attention_bias": True}))

    export = trained_export(llama_store, tmp_path, "dflash", "sliding", init=start, **changes)
    with serving_by_the_card(export, tmp_path) as server:
        greedy = server.compare("greedy", export, prompts(50, seed=1))
    assert_greedy(greedy.answers, server.target)
    assert_agrees(greedy)


def test_an_export_with_a_wrong_layer_id_fails_the_comparison(llama_store, tmp_path):
    export = trained_export(llama_store, tmp_path, "dflash", "full")
    intact = shutil.copytree(export, tmp_path / "intact")
    config = json.loads((export / "config.json").read_text())
    config["dflash_config"]["target_layer_ids"] = [1, 2]
    (export / "config.json").write_text(json.dumps(config))
    with serving_by_the_card(export, tmp_path) as server:
        spoiled = server.compare("spoiled", intact, prompts(50, seed=1))
    assert_greedy(spoiled.answers, server.target)  # which is why the output alone proves nothing of a drafter
    assert not spoiled.agrees


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_bench_finds_a_reduced_vocabulary_and_short_drafts_as_eval_scores_them(
    llama_store, kind, tmp_path, monkeypatch
):
    export = trained_export(llama_store, tmp_path, kind, "full")
    train("export", tmp_path / "run", out=export, engine="vllm", draft_vocab=64, overwrite=True)
    target, answers, store = llama_store.parent / "target", tmp_path / "answers.jsonl", tmp_path / "store"
    data = write_rows(tmp_path / "prompts.jsonl", prompts(8, seed=1))
    extract("generate", model=target, data=data, out=answers, max_new_tokens=NEW_TOKENS, device="cpu")
    extract("run", model=target, data=answers, store=store, **STORE | {"val_fraction": 1})

    interpreted = interpreted_triton(tmp_path / "triton") if ON_CPU and kind != "dflash" else {}
    for name, value in ({"PYTHONPATH": ""} | ENVIRONMENT | interpreted).items():
        monkeypatch.setenv(name, value)
    engine = {"engine": "vllm", "engine_path": Path(PYTHON).with_name("vllm"), "engine_args": shlex.join(FLAGS)}
    sizes = {"concurrency": 4, "prompts": 8, "rounds": 1, "speculative_tokens": "1,3"}
    rows = [row for row in train.json("bench", export, store=store, **engine, **sizes)["results"] if row["shape"]]
    assert len(rows) == 2
    for row in rows:
        replay = train.json("eval", export, store=store, speculative_tokens=row["speculative_tokens"])
        print(f"vLLM {VERSION}, {kind}, {row['speculative_tokens']} tokens: live {row['acceptance_length']:.3f}, "
              f"replayed {replay['acceptance_length']:.3f}")  # fmt: skip
        assert 1.1 < row["acceptance_length"] == pytest.approx(replay["acceptance_length"], rel=TOLERANCE)


def test_a_gated_deltanet_target_is_served_too(tmp_path):
    # With the usual random weights its answers are too erratic for a drafter to learn.
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.03}
    store = own_store(tmp_path, "qwen3_5_text", **sizes)
    export = trained_export(store, tmp_path, "dflash", "full")
    # On a CPU its kernels take only bfloat16, and some are in Triton.
    with serving_by_the_card(export, tmp_path, "--dtype", "bfloat16", interpreted=ON_CPU) as server:
        greedy = server.compare("greedy", export, prompts(10 if ON_CPU else 50, seed=1))
    assert_greedy(greedy.answers, server.target, ROUNDING_IN_16_BITS)
    assert_agrees(greedy)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_drafter_is_served_with_images(family, tmp_path):
    # With the usual noise in its weights, its answers are too erratic for a drafter to learn.
    model = make_vision_target(tmp_path / "target", family, noise=0.01, **VLLM_SIZES[family])
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] *= 8
    weights["lm_head.weight"][4:8] = 0  # a trained target never writes the tokens of an image or a video
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    rows = [conversation([picture(seed, (48, 32 + 8 * (seed % 3))), f"What is in {seed}?"]) for seed in range(178)]
    data = write_rows(tmp_path / "prompts.jsonl", rows[:128])
    extract("generate", model=model, data=data, out=tmp_path / "answers.jsonl", max_new_tokens=NEW_TOKENS, device="cpu")
    extract("run", model=model, data=tmp_path / "answers.jsonl", store=tmp_path / "store", **STORE)
    export = trained_export(tmp_path / "store", tmp_path, "dflash", "full")
    # The first model runner would give the drafter mRoPE's positions.
    cpu_flags = ["--dtype", "bfloat16"] if family == "qwen3_5" else []
    with serving_by_the_card(export, tmp_path, *cpu_flags, interpreted=ON_CPU) as server:
        assert_agrees(server.compare(f"{family} with images", export, rows[128 : 138 if ON_CPU else None]))


@pytest.mark.skipif(not BEST_SCORES, reason="needs the runs that tests/bench/study.py trains, in STUDY_WORK")
def test_a_real_target_is_served_with_the_studys_best_drafter(tmp_path):
    run = STUDY_WORK / "recipe/runs" / BEST_SCORES[-1].stem
    export = tmp_path / "drafter"
    train("export", run, out=export, engine="vllm")
    rows = []
    for source in ("maths", "code"):
        rows += read_lines(STUDY_WORK / f"test_{source}_prompts.jsonl")[:5]
    with serving_by_the_card(export, tmp_path, interpreted=ON_CPU, run=run) as server:
        greedy = server.compare("greedy", export, rows, new_tokens=48)
    assert_greedy(greedy.answers, server.target)
    assert_agrees(greedy)


@pytest.mark.skipif(not (DEMO / "run").exists(), reason="needs the run that make demo trains")
def test_a_real_target_is_served_with_the_demos_drafter(tmp_path):
    export = tmp_path / "drafter"
    train("export", DEMO / "run", out=export, engine="vllm")
    rows = read_lines(ROOT / "docs/examples/prompts.jsonl")[:50]
    with serving_by_the_card(export, tmp_path, run=DEMO / "run") as server:
        greedy = server.compare("greedy", export, rows, new_tokens=24)
    assert_greedy(greedy.answers, server.target)
    assert_agrees(greedy)
