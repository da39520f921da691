import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import torch
from specforge.modeling.draft.dflash import DFlashDraftModel

from dflash_shared import open_store
from dflash_train.data.blocks import make_blocks
from dflash_train.drafter.dspark import DSpark
from dflash_train.run.resolve import resolve
from dflash_train.settings import TrainSettings
from dflash_train.training.opening import starting_drafter
from dflash_train.training.step import Trainer
from dflash_train.weights.loading import adapted_to_store, load_drafter
from support.helpers import SMALL_DRAFTER, extract, make_target, results, train
from support.mocks import serving
from support.outside_models import called, layer_config, shaken, speculator

pytestmark = pytest.mark.usefixtures("no_estimate")

CPU = torch.device("cpu")
ANCHOR = 9
# The Hub's client reads its address when it is imported, so it needs a new process. One runs all three commands.
HUB_CHILD = """
import json, pathlib, sys
from support.helpers import extract, train

model, data, store = sys.argv[1:]
extract("run", model=model, data=data, store="s", like="us/drafter")
pathlib.Path("extracted").touch()
print(json.dumps([train.json("eval", "us/drafter", store=store), train.refusal("eval", "us/other", store=store)]))
"""


@torch.no_grad()
def logits(drafter, store):
    document = store.read("val", 0, drafter.config.layers)
    embedding, head = store.embedding_and_lm_head(CPU, torch.float32)
    return head(drafter(document.hidden, make_blocks([document], [torch.tensor([ANCHOR])], 4), embedding))[0]


def started_from(init, store):
    asked = TrainSettings(store=store.path, out="unused", init=str(init))
    start = starting_drafter(asked, store).drafter
    return Trainer(store, resolve(asked, store, start.config), CPU, start=start).drafter


@pytest.fixture
def export(run, tmp_path):
    train("export", run, out=tmp_path / "export")
    return tmp_path / "export"


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.slow
def test_an_export_of_either_format_given_to_init_has_identical_logits(family, store_flags, tmp_path):
    def logits_of(folder):
        return logits(adapted_to_store(load_drafter(folder), store, "it"), store)

    extract("run", store=tmp_path / "s", **store_flags | {"model": make_target(tmp_path / "m", family)})
    train("run", store=tmp_path / "s", out=tmp_path / "r", steps=3, lr=1e-2, eval_every=0, **SMALL_DRAFTER)
    store = open_store(tmp_path / "s")
    trained = logits_of(tmp_path / "r")
    for layout in ("dflash", "transformers"):
        train("export", tmp_path / "r", out=tmp_path / layout, format=layout)
        exported = logits_of(tmp_path / layout)
        assert torch.equal(logits(started_from(tmp_path / layout, store), store), exported), layout
        assert (exported - trained).norm() < 0.02 * trained.norm(), layout  # an export is rounded to bfloat16


@pytest.mark.parametrize("sliding", [False, True])
def test_a_drafter_saved_by_specforge_gives_its_logits(store, sliding, tmp_path):
    own = {"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 4]}, "block_size": 4, "num_target_layers": 6}
    theirs = shaken(DFlashDraftModel(layer_config(sliding, **own)))
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    document = store.read("val", 0, [0, 4])
    embedding, head = store.embedding_and_lm_head(CPU, torch.float32)
    sees = torch.ones(1, 1, 4, ANCHOR + 4).bool()
    hidden = theirs(
        position_ids=torch.arange(ANCHOR + 4)[None],
        noise_embedding=embedding(torch.tensor([[document.tokens[ANCHOR], 3, 3, 3]])),
        target_hidden=document.hidden[None, :ANCHOR].flatten(2),
        attention_mask={"full_attention": sees, "sliding_attention": sees.tril(ANCHOR)},
    )
    torch.testing.assert_close(logits(started_from(tmp_path, store), store), head(hidden)[0], atol=1e-4, rtol=1e-4)
    assert train.json("eval", tmp_path, store=store.path)["same_target"] is None


@pytest.mark.parametrize(
    "options", [{}, {"sliding": True}, {"sliding": True, "sliding_window_non_causal": True}, {"draft_vocab_size": 100}]
)
@pytest.mark.slow
def test_a_drafter_saved_by_speculators_gives_its_logits(store, options, tmp_path):
    theirs = speculator("dflash", store, tmp_path / "theirs", **options)
    expected = called(theirs._backbone_forward, store.documents("val")[0], torch.tensor([ANCHOR]))[1][0]
    train("run", store=store.path, out=tmp_path / "r", init=tmp_path / "theirs", steps=1, lr=1e-12, eval_every=0)
    ours = logits(load_drafter(tmp_path / "r").drafter, store)
    torch.testing.assert_close(ours[:, -expected.shape[1] :], expected, atol=1e-4, rtol=1e-4)
    train("export", tmp_path / "r", out=tmp_path / "d")
    assert (logits(load_drafter(tmp_path / "d").drafter, store) - ours).norm() < 0.03 * ours.norm()
    whole, own = (train.json("eval", tmp_path / name, store=store.path) for name in ("r", "theirs"))
    assert own["loss"] == (None if "draft_vocab_size" in options else pytest.approx(whole["loss"], rel=1e-4))
    assert ("nats" in train("eval", tmp_path / "theirs", store=store.path)) == (own["loss"] is not None)


def test_a_dspark_with_a_reduced_vocabulary_keeps_the_rows_of_its_tokens_and_drafts_no_others(
    store, tmp_path, monkeypatch
):
    theirs = speculator("dspark", store, tmp_path, draft_vocab_size=100)
    saved = load_drafter(tmp_path)
    w2 = saved.drafter.markov_head.markov_w2.weight
    assert torch.equal(w2[saved.vocabulary], theirs.markov_head.markov_w2.weight)

    drafted = set()
    drafted_if_unbarred = set()
    drafting = DSpark.drafting

    def spy(drafter, outputs, head):
        result = drafting(drafter, outputs, head)
        head_input = result.head_input[outputs.blocks.labelled]
        drafted.update(head(head_input).argmax(1).tolist())
        drafted_if_unbarred.update(replace(head, bias=None)(head_input).argmax(1).tolist())
        return result

    monkeypatch.setattr(DSpark, "drafting", spy)
    train("eval", tmp_path, store=store.path)
    vocabulary = set(saved.vocabulary.tolist())
    assert drafted <= vocabulary
    assert drafted_if_unbarred - vocabulary


def test_transformers_own_config_needs_no_vocabulary_size(store, run, tmp_path):
    train("export", run, out=tmp_path, engine="transformers")
    before, config = train.json("eval", tmp_path, store=store.path), json.loads((tmp_path / "config.json").read_text())
    del config["vocab_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert train.json("eval", tmp_path, store=store.path) == before


def test_a_run_with_init_resumes_and_repeats_without_surprises(store, export, tmp_path):
    flags = {"store": store.path, "init": export, "steps": 4, "checkpoint_every": 2, "log_every": 1, "block_size": 6}
    train("run", out=tmp_path / "a", **flags)
    train("run", out=tmp_path / "b", config=tmp_path / "a/config.toml")
    shutil.rmtree(tmp_path / "a/checkpoints/step-0000004")
    shutil.rmtree(export)
    train("run", out=tmp_path / "a", **flags)
    assert results(tmp_path / "a") == results(tmp_path / "b")
    assert "was made with --init" in train.refusal("run", out=tmp_path / "a", store=store.path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"vocab_size": 300}, "vocabulary size 300 and the store"),
        ({"num_target_layers": 9}, "depth 9"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1, 4]}}, "needs layer 1"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [4, 0, 2]}}, "out of order"),
        ({"dflash_config": {"mask_token_id": 999, "target_layer_ids": [0, 2, 4]}}, "mask token 999"),
        ({"dflash_config": None}, "has no 'target_layer_ids'"),
        ({"dflash_offline_target_fingerprint": "other"}, "add --other-target"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "rope_type 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 0.7}}, "mscale 0.7"),
        ({"attention_bias": True}, "has no layers.0.self_attn.k_proj.bias"),
        ({"intermediate_size": 8}, "has no layers.0.mlp.down_proj.weight of the shape"),
        ({"layer_types": ["sliding_attention"] * 2}, "no valid windows"),
        ({"num_attention_heads": "many"}, "no valid num_heads"),
    ],
)
@pytest.mark.slow
def test_a_drafter_that_does_not_fit_is_refused_with_the_difference(store, export, change, words, tmp_path):
    (export / "config.json").write_text(json.dumps(json.loads((export / "config.json").read_text()) | change))
    assert words in train.refusal("run", store=store.path, out=tmp_path / "r", init=export, steps=1)
    assert not (tmp_path / "r").exists()


@pytest.mark.slow
def test_another_shape_is_refused_and_another_target_needs_its_flag(store, store_flags, run, tmp_path):
    flags = {"out": tmp_path / "r", "init": run, "steps": 1}
    assert "has --num-draft-layers 2, not 3" in train.refusal("run", store=store.path, num_draft_layers=3, **flags)
    store_flags = {name: value for name, value in store_flags.items() if name != "layers"}
    wide = make_target(tmp_path / "wide", hidden_size=48)
    other = make_target(tmp_path / "other", seed=1)
    assert "hidden size 32 and" in extract.refusal(
        "run", store=tmp_path / "s", like=run, **store_flags | {"model": wide}
    )
    extract("run", store=tmp_path / "s", like=run, layers=3, **store_flags | {"model": other})
    assert open_store(tmp_path / "s").layers == [0, 2, 3, 4]
    assert "other weights" in train.refusal("run", store=tmp_path / "s", **flags)
    train("run", store=tmp_path / "s", other_target=True, **flags)
    assert load_drafter(tmp_path / "r").drafter.config.layers == [0, 2, 4]


@pytest.mark.slow
def test_a_hub_id_serves_for_like_and_for_eval_and_no_pickle_is_fetched(store, store_flags, export, tmp_path):
    files = {each.name: each.read_bytes() for each in export.iterdir()}
    files["optimizer.pt"] = b"a pickle"
    commit = "a" * 40
    fetched = []

    def hub(method, url, body, headers):
        path = urlsplit(url).path
        if "/us/drafter" not in path:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if "/tree/" in path:
            return 200, [
                {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                for n, c in files.items()
            ]
        if path.startswith("/api/"):
            return 200, {"id": "us/drafter", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        name = path.rpartition("/")[2]
        if method == "GET":
            command = "eval" if (tmp_path / "extracted").exists() else "extract"
            fetched.append((command, name))
        return 200, files[name], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}

    with serving(hub) as address:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, "-c", HUB_CHILD, store_flags["model"], store_flags["data"], store.path]
        child = subprocess.run(command, env=env, capture_output=True, text=True, cwd=tmp_path)
    assert child.returncode == 0, child.stderr
    scores, refusal = json.loads(child.stdout)
    assert fetched == [("extract", "config.json"), ("eval", "model.safetensors")]
    assert open_store(tmp_path / "s").layers == store.layers
    assert scores["loss"] == pytest.approx(train.json("eval", export, store=store.path)["loss"])
    assert "error: us/other is no folder" in refusal
