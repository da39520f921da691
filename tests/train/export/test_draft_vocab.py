import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from dflash_train.evaluation.speed_up import weights_digest
from support.costs import shape, write_costs
from support.helpers import SMALL_DRAFTER, STOP, extract, load_target, train, write_rows
from support.live import dflash, load_outside

SERVABLE = SMALL_DRAFTER | {"head_dim": 32, "steps": 2}


def kept_tokens(export):
    offsets = load_file(export / "model.safetensors")["d2t"]
    return (offsets + torch.arange(len(offsets))).tolist()


def test_the_head_keeps_the_commonest_training_answer_tokens_and_eval_is_live_decoding(
    learned, own_answers, target, tmp_path
):
    train("export", learned, out=tmp_path / "small", draft_vocab=2, engine="llama.cpp")
    tokens = kept_tokens(tmp_path / "small")
    counts = Counter(token for each in own_answers.documents("train") for token in each.tokens[each.loss_mask].tolist())
    assert len(tokens) == 2 and STOP in tokens
    assert min(counts[each] for each in tokens if each != STOP) >= max(counts[each] for each in counts.keys() - tokens)
    model = load_target(target)
    head = load_file(tmp_path / "small/model.safetensors")["lm_head.weight"]
    assert torch.equal(head, model.lm_head.weight[tokens].bfloat16())

    # PyPI dflash decodes with the whole export, and is given that head's logits.
    train("export", learned, out=tmp_path / "whole")
    outside = load_outside(tmp_path / "whole")
    outside.compute_logits = lambda hidden, _: torch.full((*hidden.shape[:2], 264), -torch.inf).index_copy(
        2, torch.tensor(tokens), hidden @ head.float().T
    )
    steps = 0
    for document in own_answers.documents("val"):
        answer = int(document.loss_mask.sum())
        prompt = document.tokens[None, ~document.loss_mask]
        live = dflash.model.dflash_generate(outside, model, prompt, answer + 4, None, return_stats=True)
        steps += int((torch.tensor([0, *live.acceptance_lengths]).cumsum(0) < answer - 1).sum())
    small, whole = (train.json("eval", tmp_path / name, store=own_answers.path) for name in ("small", "whole"))
    assert small["steps"] == pytest.approx(steps, abs=1) and small["steps"] > whole["steps"] + 3
    assert small["shape"]["draft_vocab"] == 2


@pytest.fixture(scope="module")
def two_sources(target, tmp_path_factory):
    """The answers of `large` have tokens 10 to 19 and those of `small` 100 to 109. All prompts have 200."""
    folder = tmp_path_factory.mktemp("sources")
    sources = []
    for name, first, count in (("large", 10, 40), ("small", 100, 8)):
        answer = list(range(first, first + 10))
        rows = [{"input_ids": [20 + n, *[200] * 30, *answer], "loss_mask": [0] * 31 + [1] * 10} for n in range(count)]
        sources += ["--data", f"{name}={write_rows(folder / f'{name}.jsonl', rows)}"]
    extract("run", *sources, model=target, store=folder / "store", val_fraction=0.25)
    return folder / "store"


@pytest.mark.parametrize(("mix", "first", "loser"), [({}, 10, "small"), ({"mix": "small=3"}, 100, "large")])
@pytest.mark.slow
def test_tokens_follow_the_runs_mixture_and_a_source_that_loses_is_named(two_sources, mix, first, loser, tmp_path):
    train("run", store=two_sources, out=tmp_path / "r", **SERVABLE, **mix)
    notes = train.notes("export", tmp_path / "r", out=tmp_path / "d", draft_vocab=11)
    assert kept_tokens(tmp_path / "d") == [STOP, *range(first, first + 10)]
    assert notes.count("cannot draft") == 1 and f"100% of the answer tokens of the source {loser}" in notes
    assert "cannot draft" not in train.notes("export", tmp_path / "r", out=tmp_path / "e", draft_vocab=21)


@pytest.mark.slow
def test_each_engine_gets_the_layout_that_it_reads_or_a_reason(store, tmp_path):
    for kind in ("dflash", "dspark", "dflash2"):
        train("run", store=store.path, out=tmp_path / kind, drafter=kind, **SERVABLE)
    flags = {"out": tmp_path / "d", "draft_vocab": 32, "overwrite": True}

    def usable(kind, **more):
        train("export", tmp_path / kind, **flags | more)
        config = json.loads((tmp_path / "d/config.json").read_text())
        sections = (tmp_path / "d/README.md").read_text().split("### ")[1:]
        assert config["draft_vocab_size"] == 32
        assert train.json("eval", tmp_path / "d", store=store.path)["drafter"] == kind
        return config["architectures"], [each.split()[0] for each in sections if "Not usable" not in each]

    assert usable("dflash") == (["DFlashDraftModel"], ["vLLM"])
    assert usable("dflash", engine="llama.cpp") == (["Qwen3DSparkModel"], ["llama.cpp"])
    assert usable("dspark") == (["Qwen3DSparkModel"], ["vLLM", "llama.cpp"])
    train("export", tmp_path / "dspark", out=tmp_path / "whole")
    small, whole = (load_file(tmp_path / name / "model.safetensors") for name in ("d", "whole"))
    w2 = "markov_head.markov_w2.weight"
    assert whole[w2].any() and torch.equal(small[w2], whole[w2][kept_tokens(tmp_path / "d")])
    assert "reads no --draft-vocab" in train.refusal("export", tmp_path / "dflash2", **flags)
    assert "reads no --draft-vocab" in train.refusal("export", tmp_path / "dspark", engine="sglang", **flags)
    assert "lower it" in train.refusal("export", tmp_path / "dspark", **flags | {"draft_vocab": 264})


def test_a_store_that_has_moved_is_asked_for(store, tmp_path):
    shutil.copytree(store.path, tmp_path / "s")
    train("run", store=tmp_path / "s", out=tmp_path / "r", **SERVABLE)
    (tmp_path / "s").rename(tmp_path / "moved")
    assert "give it as --store" in train.refusal("export", tmp_path / "r", out=tmp_path / "d", draft_vocab=32)
    train("export", tmp_path / "r", out=tmp_path / "d", draft_vocab=32, store=tmp_path / "moved")
    assert len(kept_tokens(tmp_path / "d")) == 32


@pytest.mark.slow
def test_the_runs_own_store_is_found_from_another_folder(store, tmp_path, monkeypatch):
    monkeypatch.chdir(store.path.parent)
    train("run", store=store.path.name, out=tmp_path / "r", **SERVABLE)
    monkeypatch.chdir(tmp_path)
    train("export", "r", out="d", draft_vocab=32)
    assert len(kept_tokens(tmp_path / "d")) == 32


def test_a_drafter_that_is_no_better_than_none_gets_a_warning(run, store, tmp_path):
    assert "no better than no drafter" in train.notes("export", run, out=tmp_path / "d")
    digest = weights_digest(load_file(tmp_path / "d/model.safetensors"))
    for cost, warns in ((1.5, False), (2.5, True)):  # a measurement counts for more than the estimate
        costs = write_costs(tmp_path / "c.json", store.manifest.target, {(shape(9), 3, 1): cost}, digest=digest)
        notes = train.notes("export", run, out=tmp_path / "d", costs=costs, overwrite=True)
        assert ("no better than no drafter" in notes) == warns
        assert ("slower than no drafter" in (tmp_path / "d/README.md").read_text()) == warns
