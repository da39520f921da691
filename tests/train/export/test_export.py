"""What engines need of an export. The facts on vLLM 0.35 and SGLang 1.0 come from reading their source."""

import json
import re
import shlex

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from transformers import AutoModel, Qwen3Config

from dflash_shared import open_store
from dflash_train.export.card import model_card
from dflash_train.export.engines import why_engine_refuses
from dflash_train.run.folder import run_at
from dflash_train.run.resolve import drafter_config, resolve
from dflash_train.settings import TrainSettings
from support.helpers import SMALL_DRAFTER, VOCAB, WIDTH, extract, load_target, make_target, train
from support.live import assisted_passes

pytestmark = pytest.mark.usefixtures("no_estimate")

# Both engines pass over a missing weight in silence, and SGLang over an unknown one too.
LAYER = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
LAYER += [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
BACKBONE = {
    f"{each}.weight" for each in ("fc", "hidden_norm", "norm", *(f"layers.{n}.{x}" for n in (0, 1) for x in LAYER))
}
CONVOLUTIONS = [f"layers.{n}.{each}_conv" for n in (0, 1) for each in ("attention", "mlp")]


def reranker_shapes():
    """LiLiCorr's, at a rank of 8 and a block of 4."""
    linear = dict.fromkeys(["token_proj", "pass_hidden_proj", "context_proj"], (8, WIDTH))
    linear |= dict.fromkeys(["out_head", "in_head", "anchor_out_head", "feature_mlp.down_proj"], (8, 8))
    linear |= {"feature_mlp.up_proj": (8, 5), "factor_input_proj": (8, 24), "feature_norm": (5,)}
    shapes = {"slot_embedding": (1, 1, 3, 1, 8), "rank_embedding": (1, 1, 1, 8, 8), "relative_slot_bias": (1, 7)}
    shapes |= {"same_slot_bias": (1,), "output_norm.weight": (8,), "anchor_norm.weight": (8,)}
    for layer in ("layers.0", "layers.1"):
        linear |= {f"{layer}.attn.out_proj": (8, 8), f"{layer}.mlp.up_proj": (16, 8), f"{layer}.mlp.down_proj": (8, 16)}
        shapes |= {f"{layer}.attn.in_proj_weight": (24, 8), f"{layer}.attn.in_proj_bias": (24,)}
        shapes |= {f"{layer}.attn_norm.weight": (8,), f"{layer}.mlp_norm.weight": (8,)}
    for name, shape in linear.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


ADDED = {
    "dflash": ("DFlashDraftModel", {}),
    "dspark": (
        "Qwen3DSparkModel",
        {f"markov_head.markov_w{n}.weight": (VOCAB, 8) for n in (1, 2)}
        | {"confidence_head.proj.weight": (1, WIDTH + 8), "confidence_head.proj.bias": (1,)},
    ),
    "dflash2": (
        "DFlash2DraftModel",
        {f"{each}.base_kernel": (2, 2, WIDTH) for each in CONVOLUTIONS}
        | {f"{each}.kernel_projection.weight": (4 * WIDTH // 16, WIDTH) for each in CONVOLUTIONS}
        | {f"candidate_selector.{each}_codebook": (VOCAB, 8) for each in ("predecessor", "successor")}
        | {"candidate_selector.hidden_projection.weight": (8, WIDTH)},
    ),
    "lilicorr": ("LiLiCorrDraftModel", {f"lilicorr.{name}": shape for name, shape in reranker_shapes().items()}),
}


def code_in(card, language):
    return [each.content for each in MarkdownIt().parse(card) if each.type == "fence" and each.info == language]


@pytest.mark.parametrize("kind", ADDED)
def test_the_config_weights_and_commands_are_those_that_vllm_and_sglang_read(store, kind, tmp_path):
    shape = {"drafter": kind, "rank": 8, "head_dim": 32, "sliding_layers": 1, "sliding_window": 7, "rope_theta": 500}
    train("run", store=store.path, out=tmp_path / "r", steps=1, **SMALL_DRAFTER | shape)
    train("export", tmp_path / "r", out=tmp_path / "d")
    architecture, added = ADDED[kind]
    weights = load_file(tmp_path / "d/model.safetensors")
    assert set(weights) >= BACKBONE
    assert {name: weights[name].shape for name in set(weights) - BACKBONE} == added
    config = Qwen3Config.from_pretrained(tmp_path / "d")  # as both read it
    nested = config.dflash_config
    assert (config.architectures, config.vocab_size, config.block_size) == ([architecture], VOCAB, 4)
    assert (config.layer_types, config.sliding_window) == (["sliding_attention", "full_attention"], 7)
    assert getattr(config, "is_causal", None) is None and config.rope_parameters["rope_theta"] == 500
    assert nested["target_layer_ids"] == [0, 2, 4] and not store.token_counts()[nested["mask_token_id"]]
    assert nested["mask_token"] != "<|MASK|>"
    if kind == "dspark":
        assert (config.markov_rank, config.markov_head_type) == (8, "vanilla")
        assert config.enable_confidence_head and config.confidence_head_with_markov
    if kind == "dflash2":
        sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
        assert {key: nested[key] for key in sizes} == sizes
    if kind == "lilicorr":
        sizes = {"candidate_topk": 8, "hidden_size": 8, "factor_dim": 8, "num_layers": 2, "num_heads": 1}
        sizes |= {"mlp_ratio": 2, "logit_scale": 8, "vector_eps": 1e-4}
        assert {key: nested[f"lilicorr_{key}"] for key in sizes} == sizes
        assert "conv_kernel_size" not in nested  # or both would build convolutions
    vllm, sglang = map(shlex.split, code_in((tmp_path / "d/README.md").read_text(), "sh"))  # llama.cpp objects
    method, drafted = ("dspark", 4) if kind == "dspark" else ("dflash", 3)
    assert json.loads(vllm[-1]) == {"method": method, "model": "DRAFTER", "num_speculative_tokens": drafted}
    assert method.upper() in sglang and sglang[-2:] == ["--speculative-num-draft-tokens", str(drafted + 1)]


@pytest.mark.parametrize("width", [1024, 2560, 2816, 2880, 3584, 5120])
def test_default_heads_can_be_split_over_up_to_eight_gpus(store, width):
    wide = open_store(store.path)
    target = wide.manifest.target.model_copy(update={"width": width})
    wide.manifest = wide.manifest.model_copy(update={"target": target})
    config = drafter_config(resolve(TrainSettings(store="-", out="-"), wide), target)
    assert config.num_heads % 8 == config.num_heads % config.num_kv_heads == 8 % config.num_kv_heads == 0
    assert why_engine_refuses("vllm", config, target) is None


def test_what_an_engine_would_serve_differently_is_refused_by_name(store, store_flags, tmp_path):
    train("run", store=store.path, out=tmp_path / "r", steps=1, sliding_layers=1, **SMALL_DRAFTER)
    out = tmp_path / "d"
    assert "no causal layers" in train.refusal("export", tmp_path / "r", out=out, format="transformers")
    assert "cannot mix causal" in train.refusal("export", tmp_path / "r", out=out, engine="llama.cpp")
    assert "does not load --format" in train.refusal(
        "export", tmp_path / "r", out=out, engine="vllm", format="transformers"
    )
    extract("run", store=tmp_path / "s", **store_flags | {"model": make_target(tmp_path / "m", "phi")})
    train("run", store=tmp_path / "s", out=tmp_path / "biased", steps=1, sliding_layers=2, **SMALL_DRAFTER)
    assert "bias of the target's LM head" in train.refusal("export", tmp_path / "biased", out=out, engine="vllm")
    assert not out.exists()
    train("export", tmp_path / "biased", out=out)
    assert "### vLLM\n\nNot usable: it leaves out the bias" in (out / "README.md").read_text()
    assert json.loads((out / "config.json").read_text())["is_causal"] is True


def test_a_refusal_names_the_engine_that_was_asked_for_even_if_no_engine_would_serve(run, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_train.export.export.why_engine_refuses", lambda engine, *_: f"{engine}'s reason")
    refusal = train.refusal("export", run, out=tmp_path / "d", engine="sglang")
    assert "sglang would not serve" in refusal
    assert "sglang's reason" in refusal


@pytest.mark.slow
def test_assisted_generation_is_greedy_and_takes_the_passes_that_replay_counts(own_answers, learned, target, tmp_path):
    train("export", learned, out=tmp_path, format="transformers")
    drafter, report = AutoModel.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    model, replayed = load_target(target), train.json("eval", tmp_path, store=own_answers.path)
    passes = sum(assisted_passes(model, drafter, each) for each in own_answers.documents("val"))
    assert replayed["acceptance_length"] > 1.15 and passes == pytest.approx(replayed["steps"], rel=0.02)


@pytest.mark.parametrize("layout", ["dflash", "transformers"])
def test_the_cards_python_runs(learned, own_answers, target, layout, tmp_path):
    train("export", learned, out=tmp_path, format=layout, describe_data=True)
    card, document = (tmp_path / "README.md").read_text(), own_answers.documents("val")[0]
    names = {"input_ids": document.tokens[None, ~document.loss_mask]}
    (code,) = code_in(card, "python")
    exec(code.replace("DRAFTER", str(tmp_path)).replace("TARGET", str(target)), names)
    length = min(names["output"].shape[1], len(document.tokens))
    assert length > names["input_ids"].shape[1] and torch.equal(names["output"][0, :length], document.tokens[:length])
    accepted = train.json("eval", learned, store=own_answers.path)["acceptance_length"]
    assert f"**{accepted:.2f}**" in card and "`answers.jsonl`. The answers are the target's own" in card
    assert ModelCard(card).data.base_model is None  # the Hub would refuse a folder's path
    assert sorted(each.name for each in tmp_path.iterdir()) == ["README.md", "config.json", "model.safetensors"]


def test_names_stay_text_in_the_card_and_its_commands(run):
    name = "a/b'; `x` $(y) <img src=z>\n```\n# w"
    info = run_at(run)
    info.target.model = name
    info.target.revision = "abc"
    info.data.files = [name]
    info.drafter.head_dim = 64  # which vLLM can serve
    card = model_card(info, info.stages(4), {}, "dflash")
    assert ModelCard(card).data.base_model == name
    assert not re.search("<img|<h1>w", MarkdownIt().render(ModelCard(card).text))
    vllm = shlex.split(code_in(card, "sh")[0])
    assert vllm[2:5] == [name, "--revision", "abc"]
