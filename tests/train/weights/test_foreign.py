"""Other trainers' layouts: each is read as its own code computes it, or is refused by name."""

import json
import random
import shutil
import string

import dflash.model
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_shared import open_store
from dflash_shared.drafter_files import unless_padded
from dflash_train.data.blocks import make_blocks
from dflash_train.weights.loading import adapted_to_store, load_drafter
from support.helpers import SMALL_DRAFTER, VOCAB, WIDTH, extract, load_target, make_target, train
from support.live import compare_with_replay, load_outside
from support.outside_models import layer_config, shaken, speculator

pytestmark = pytest.mark.usefixtures("no_estimate")

CPU = torch.device("cpu")
ANCHOR = 9
GPT_OSS_ROPE = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "truncate": False}
GPT_OSS_ROPE |= {"original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}


def exported(run, folder):
    """A run's config and weights, as another trainer might hold them."""
    train("export", run, out=folder)
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.startswith("dflash_offline")}
    return config, load_file(folder / "model.safetensors")


def saved(folder, config, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")
    return folder


def edited(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def figures(drafter, store):
    result = train.json("eval", drafter, store=store.path)
    return result["tokens"], result["steps"], result["by_position"], pytest.approx(result["loss"], rel=1e-4)


def trained(store, out, **flags):
    train("run", store=store.path, out=out, **SMALL_DRAFTER | {"steps": 60, "lr": 1e-2, "eval_every": 0} | flags)
    return out


@torch.no_grad()
def outputs(folder, store, embedding_scale):
    """One block's outputs in our model, and in PyPI dflash's with this scale of the embedding."""
    ours = adapted_to_store(load_drafter(folder), store, "it")
    document = store.read("val", 0, ours.config.layers)
    embedding, _ = store.embedding_and_lm_head(CPU, torch.float32)
    theirs = load_outside(folder)(
        position_ids=torch.arange(ANCHOR + 4)[None],
        noise_embedding=embedding.weight[torch.tensor([[document.tokens[ANCHOR], 3, 3, 3]])] * embedding_scale,
        target_hidden=document.hidden[None, :ANCHOR].flatten(2),
    )
    return ours(document.hidden, make_blocks([document], [torch.tensor([ANCHOR])], 4), embedding), theirs


def z_lab(folder, store, architecture="DFlashDraftModel", own=(), **more):
    keys = {"mask_token_id": 3, "target_layer_ids": store.layers} | dict(own)
    config = layer_config(dflash_config=keys, block_size=4, num_target_layers=6, **more)
    config.sliding_window = 5 if config.use_sliding_window else None
    shaken(getattr(dflash.model, architecture)(config)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def scaled_store(store_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    extract("run", store=folder / "s", **store_flags | {"model": make_target(folder / "m", "gemma2")})
    return open_store(folder / "s")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.slow
def test_attention_biases_and_gpt_oss_rope_load_train_and_export(family, store, scaled_store, tmp_path):
    store = store if family == "llama" else scaled_store
    copied = {"initial_context_length": 4096, "swiglu_limit": 7.0, "max_position_embeddings": 131072}
    theirs = z_lab(tmp_path / "theirs", store, attention_bias=True, rope_parameters=dict(GPT_OSS_ROPE), **copied)
    torch.testing.assert_close(*outputs(theirs, store, 1), atol=1e-4, rtol=1e-4)

    train("run", store=store.path, out=tmp_path / "r", init=theirs, steps=3, lr=1e-2, eval_every=0)
    config, weights = exported(tmp_path / "r", tmp_path / "e")
    assert config["attention_bias"] and config["rope_parameters"] == GPT_OSS_ROPE
    before = load_file(theirs / "model.safetensors")
    for name in (f"layers.1.self_attn.{each}_proj.bias" for each in "qkvo"):
        assert 0.001 < (weights[name] - before[name]).abs().max() < 0.2, name
    torch.testing.assert_close(*outputs(tmp_path / "e", store, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mscale", [1.0, 0.707])
def test_kimis_yarn_which_does_not_sharpen_attention_loads_and_exports(mscale, store, tmp_path):
    rope = GPT_OSS_ROPE | {"truncate": True, "mscale": mscale, "mscale_all_dim": mscale}
    theirs = z_lab(tmp_path / "theirs", store, rope_parameters=rope, max_position_embeddings=131072)
    ours, expected = outputs(theirs, store, 1)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    train("run", store=store.path, out=tmp_path / "r", init=theirs, steps=1, lr=1e-9, eval_every=0)
    exported(tmp_path / "r", tmp_path / "e")
    assert (outputs(tmp_path / "e", store, 1)[1] - expected).norm() < 0.03 * expected.norm()  # bfloat16

    edited(theirs, lambda config: config["rope_parameters"].update(mscale_all_dim=0.5))
    assert f"mscale {mscale}" in train.refusal("eval", theirs, store=store.path)


def test_a_dflash2_with_sliding_layers_that_are_not_causal_loads_and_trains_on(store, tmp_path):
    own = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
    theirs = z_lab(tmp_path / "theirs", store, "DFlash2DraftModel", own, sliding=True, is_causal=False)
    torch.testing.assert_close(*outputs(theirs, store, 1), atol=1e-4, rtol=1e-4)
    flags = {"store": store.path, "init": theirs, "steps": 2, "eval_every": 0}
    assert "causal-sliding" in train.refusal("run", out=tmp_path / "r", causal_sliding=True, **flags)
    train("run", out=tmp_path / "r", **flags)
    assert exported(tmp_path / "r", tmp_path / "e")[0]["is_causal"] is False


@pytest.mark.slow
def test_no_causal_sliding_is_served_as_it_was_trained(own_answers, target, tmp_path):
    flags = {"sliding_layers": 1, "sliding_window": 6, "no_causal_sliding": True, "loss": "ce", "steps": 120}
    run = trained(own_answers, tmp_path / "r", **flags)
    assert [each.causal for each in load_drafter(run).drafter.config.attention_patterns] == [False, False]
    assert exported(run, tmp_path / "e")[0]["is_causal"] is False
    counts = compare_with_replay(tmp_path / "e", load_target(target), own_answers, own_answers.documents("val"))
    assert counts["tokens"] > 1.1 * counts["steps"]
    assert counts["agreeing_steps"] >= 0.98 * counts["steps"]


@pytest.mark.slow
def test_deepspecs_dflash_drafts_from_the_anchor_as_ours_can(own_answers, tmp_path):
    run = trained(own_answers, tmp_path / "r", sample_from_anchor=True, loss="ce", head_dim=32)  # only vLLM serves it
    config, weights = exported(run, tmp_path / "e")
    nested = config.pop("dflash_config")
    assert nested.pop("sample_from_anchor") is True
    config |= nested | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0, "enable_confidence_head": False}
    theirs = saved(tmp_path / "theirs", config | {"num_anchors": 512}, weights)
    assert len(train.json("eval", theirs, store=own_answers.path)["by_position"]) == 4
    assert figures(theirs, own_answers) == figures(tmp_path / "e", own_answers)
    train("run", store=own_answers.path, out=tmp_path / "more", init=theirs, steps=1, eval_every=0)
    assert load_drafter(tmp_path / "more").drafter.config.sample_from_anchor


def test_model_optimizers_dspark_is_read(store, tmp_path):
    config, weights = exported(trained(store, tmp_path / "r", drafter="dspark", steps=5), tmp_path / "e")
    for key in ("sample_from_anchor", "enable_confidence_head", "confidence_head_with_markov"):
        del config[key]
    head = {key: config.pop(key) for key in ("markov_rank", "markov_head_type")}
    del config["dflash_config"]["sample_from_anchor"]
    config["dflash_config"] |= head | {"projector_type": "dspark", "shift_label": True, "use_confidence_head": True}
    weights = {
        name.removeprefix("markov_head.").replace("confidence_head.proj", "confidence_proj"): weight
        for name, weight in weights.items()
    }
    theirs = saved(tmp_path / "theirs", config | {"architectures": ["DFlashDraftModel"]}, weights)
    assert figures(theirs, store) == figures(tmp_path / "e", store)


@pytest.mark.slow
def test_keys_that_trainers_save_without_effect_are_passed_over(run, store, tmp_path):
    config, weights = exported(run, tmp_path / "e")
    config = transformers.Qwen3Config(**config).to_dict()  # with the defaults that `save_pretrained` leaves out
    config |= {"fc_norm": False, "base_model": "a/b", "base_model_revision": "abc", "v_head_dim": 128}
    config |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    config |= {"mla_use_output_gate": False}  # TorchSpec's DFlash2 saves MLA's sizes without using it
    config["dflash_config"] |= {"attention_mode": "gqa", "loss_decay_gamma": 7.0}
    assert figures(saved(tmp_path / "theirs", config, weights), store) == figures(tmp_path / "e", store)


def test_speculators_dspark_without_the_key_does_not_draft_from_the_anchor(store, tmp_path):
    speculator("dspark", store, tmp_path, sample_from_anchor=False)
    expected = figures(tmp_path, store)
    assert len(expected[2]) == 3
    assert figures(edited(tmp_path, lambda config: config.pop("sample_from_anchor")), store) == expected


def test_torchspecs_names_and_depth_are_read(learned, own_answers, store_flags, tmp_path):
    config, weights = exported(learned, tmp_path / "e")
    nested = config.pop("dflash_config")
    config |= nested | {"model_type": "dflash", "target_hidden_size": WIDTH, "_torchspec_version": "0.1.0"}
    config |= {"num_target_layers": len(nested["target_layer_ids"]), "target_num_hidden_layers": 6}
    for ours, theirs in {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}.items():
        weights[f"{theirs}.weight"] = weights.pop(f"{ours}.weight")
    theirs = saved(tmp_path / "theirs", config, weights)
    assert figures(theirs, own_answers) == figures(tmp_path / "e", own_answers)
    flags = {"model": store_flags["model"], "data": store_flags["data"], "store": tmp_path / "s", "dry_run": True}
    assert extract.json("run", like=theirs, **flags)["layers"] == nested["target_layer_ids"]

    edited(theirs, lambda config: config.pop("block_size"))
    assert "no block_size, so 16 is assumed" in train.notes("eval", theirs, store=own_answers.path)
    edited(theirs, lambda config: config.update(target_num_hidden_layers=7))
    assert "depth 7" in extract.refusal("run", like=theirs, **flags)


@pytest.mark.parametrize("table", ["lm_head.weight", "embed_tokens.weight", "reduced"])
def test_a_drafters_own_table_is_the_one_that_is_scored(table, learned, own_answers, tmp_path):
    """Each drafter here computes the function of the export, but only with its own table."""
    config, weights = exported(learned, tmp_path / "e")
    embedding, head = own_answers.embedding_and_lm_head(CPU, torch.bfloat16)
    if table == "embed_tokens.weight":  # the mask token's row moves to a new last row
        mask = config["dflash_config"]["mask_token_id"]
        weights[table] = torch.cat([embedding.weight, embedding.weight[mask][None]])
        config["dflash_config"]["mask_token_id"] = VOCAB
    else:
        weights |= {"norm.weight": -weights["norm.weight"], "lm_head.weight": -head.weight}
    if table == "reduced":  # to all tokens, in reverse order
        weights |= {"lm_head.weight": -head.weight.flip(0), "d2t": VOCAB - 1 - 2 * torch.arange(VOCAB)}
    theirs = saved(tmp_path / "theirs", config, weights)

    expected, got = (train.json("eval", each, store=own_answers.path) for each in (tmp_path / "e", theirs))
    assert got["acceptance_length"] == expected["acceptance_length"] > 1.1
    if table != "embed_tokens.weight":
        (reading,) = got["readings"]
        assert "own lm_head.weight" in reading["scored"] and reading["acceptance_length"] < 1.02
        assert got["same_target"] is None
    flags = {"store": own_answers.path, "out": tmp_path / "r", "init": theirs, "steps": 1, "mask_token_id": 3}
    assert "has another " + table.replace("reduced", "lm_head") in train.refusal("run", **flags)
    train("run", other_target=True, eval_every=0, **flags)


def test_copies_of_the_targets_tables_prove_the_target_and_draw_no_warning(learned, own_answers, tmp_path):
    config, weights = exported(learned, tmp_path / "e")
    embedding, head = own_answers.embedding_and_lm_head(CPU, torch.float32)
    weights |= {"embed_tokens.weight": embedding.weight[:260], "lm_head.weight": head.weight[:260]}
    theirs = saved(tmp_path / "theirs", config | {"vocab_size": 260}, weights)
    result = train.json("eval", theirs, store=own_answers.path)
    assert (result["same_target"], result["readings"]) == (True, [])
    weights |= {"embed_tokens.weight": -embedding.weight, "lm_head.weight": -head.weight}
    assert (
        train.json("eval", saved(tmp_path / "other", config, weights), store=own_answers.path)["same_target"] is False
    )


@pytest.mark.parametrize("kind", ["dflash", "dspark", "dflash2"])
@pytest.mark.parametrize("vocab_size", [260, 320])
def test_padding_of_the_vocabulary_changes_nothing(kind, vocab_size, store, store_flags, tmp_path):
    config, weights = exported(trained(store, tmp_path / "r", drafter=kind, steps=5), tmp_path / "e")
    for name, weight in weights.items():
        if len(weight) == VOCAB:
            weight[260:] = 0  # the tokenizer has 260 tokens
            weights[name] = torch.cat([weight, torch.ones_like(weight)])[:vocab_size]
    whole = weights | {
        name: torch.cat([weight[:260], weight.new_zeros(4, weight.shape[1])])
        for name, weight in weights.items()
        if len(weight) == vocab_size
    }
    theirs = saved(tmp_path / "theirs", config | {"vocab_size": vocab_size}, weights)
    assert figures(theirs, store) == figures(saved(tmp_path / "whole", config, whole), store)
    train("run", store=store.path, out=tmp_path / "more", init=theirs, steps=1, eval_every=0)
    extract("run", **store_flags | {"store": tmp_path / "s", "like": theirs, "dry_run": True})


def test_a_vocabulary_that_lacks_real_tokens_is_refused(run, store, store_flags, tmp_path):
    config, weights = exported(run, tmp_path / "e")
    theirs = saved(tmp_path / "theirs", config | {"vocab_size": 256}, weights)
    assert "vocabulary size 256" in train.refusal("eval", theirs, store=store.path)
    assert "vocabulary size 256" in extract.refusal("run", **store_flags | {"store": tmp_path / "s", "like": theirs})


@pytest.mark.parametrize(
    ("sizes", "is_padding"),
    [
        ((151669, 151936), True),  # Qwen3's tokenizer and table
        ((151936, 152064), True),  # two sizes of Qwen2.5
        ((200019, 201088), True),  # gpt-oss
        ((50295, 51200), True),  # Phi-2
        ((32000, 32768), False),  # Llama 2 and Mistral 0.3, which have one width and depth
        ((128256, 151936), False),
    ],
)
def test_padding_is_told_from_another_tokenizer_by_the_sizes_alone(sizes, is_padding):
    for own, targets in (sizes, sizes[::-1]):
        assert unless_padded(own, targets, None) == (None if is_padding else own)


@pytest.mark.parametrize(
    ("kind", "options", "is_causal_in_vllm", "words"),
    [
        ("dflash", {}, True, "bidirectional full-attention"),
        ("dflash", {"sliding": True}, True, "bidirectional full-attention"),
        ("dspark", {"sliding": True, "sliding_window_non_causal": True}, None, "bidirectional sliding"),
        ("dflash", {"sliding": True, "sliding_window_non_causal": True}, False, None),
        ("dspark", {"sliding": True}, None, None),
        ("dflash2", {"sliding": True}, False, None),
    ],
)
def test_eval_says_where_vllm_masks_speculators_blocks_otherwise(
    kind, options, is_causal_in_vllm, words, store, tmp_path
):
    speculator(kind, store, tmp_path, **options)
    readings = train.json("eval", tmp_path, store=store.path)["readings"]
    assert [words in each["scored"] and "vLLM" in each["other"] for each in readings] == [True] * bool(words)
    if is_causal_in_vllm:  # a key that vLLM obeys too leaves one reading
        edited(tmp_path, lambda config: config["transformer_layer_config"].update(is_causal=False))
        assert not train.json("eval", tmp_path, store=store.path)["readings"]


@pytest.mark.slow
def test_the_other_readings_figure_is_that_of_a_config_which_states_it(learned, own_answers, tmp_path):
    config, weights = exported(learned, tmp_path / "e")
    for name in weights:  # so that what a slot attends to matters
        weights[name] = weights[name] * (8 if name.endswith("o_proj.weight") else 1)
    plain = saved(tmp_path / "plain", config, weights)
    nested = config.pop("dflash_config")
    as_speculators = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": config,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in nested["target_layer_ids"]],
        "mask_token_id": nested["mask_token_id"],
        "sliding_window_non_causal": False,
    }
    causal = saved(tmp_path / "causal", config | {"dflash_config": nested | {"causal": True}}, weights)
    theirs, plain, causal = (
        train.json("eval", each, store=own_answers.path, split="all")
        for each in (saved(tmp_path / "theirs", as_speculators, weights), plain, causal)
    )
    assert theirs["acceptance_length"] == plain["acceptance_length"] != causal["acceptance_length"]
    assert theirs["readings"][0]["acceptance_length"] == causal["acceptance_length"]


@pytest.mark.slow
def test_both_scales_of_the_embedding_are_scored_if_the_config_states_none(scaled_store, tmp_path):
    store = scaled_store
    run = trained(store, tmp_path / "r", loss="ce", steps=300)
    config, _ = exported(run, tmp_path / "e")
    config["rms_norm_eps"] = 1e-6
    del config["dflash_config"]["input_embedding_scale"]
    theirs = saved(tmp_path / "theirs", config, load_drafter(run).drafter.served_weights())  # these expect the scale

    def scored(drafter):
        return train.json("eval", drafter, store=store.path, split="train")

    expected, unstated = scored(run), scored(theirs)
    assert not scored(tmp_path / "e")["readings"]
    assert unstated["acceptance_length"] < expected["acceptance_length"] - 0.05
    assert unstated["readings"][0]["acceptance_length"] == pytest.approx(expected["acceptance_length"], abs=0.005)
    assert "unscaled embedding" in train.notes("run", store=store.path, out=tmp_path / "more", init=theirs, steps=1)

    edited(theirs, lambda config: config["dflash_config"].update(input_embedding_scale=WIDTH**0.5))
    stated = scored(theirs)
    assert stated["acceptance_length"] == pytest.approx(expected["acceptance_length"], abs=0.005)
    assert stated["readings"][0]["acceptance_length"] == pytest.approx(unstated["acceptance_length"], abs=0.005)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"architectures": ["DominoDraftModel"]}, "a DominoDraftModel, an architecture that is not supported"),
        ({"architectures": ["Gemma4DSparkModel"]}, "a Gemma4DSparkModel, an architecture"),
        ({"architectures": ["LlamaForCausalLMEagle3"], "dflash_config": None}, "describes a LlamaForCausalLMEagle3"),
        ({"speculators_model_type": "xpress"}, "a xpress drafter"),
        ({"projector_type": "domino"}, "projector_type 'domino'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention layers"),
        ({"attention_mode": "mla"}, "attention_mode 'mla'"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers [1, 0]"),
        ({"fc_norm": True}, "fc_norm True"),
        ({"shift_label": True}, "shift_label True"),
        ({"use_qk_norm": False}, "use_qk_norm False"),
        ({"target_hidden_size": 64}, "target_hidden_size 64"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, "eagle_aux_hidden_state_layer_ids"),
        ({"draft_vocab_size": 100}, "draft_vocab_size 100"),
        ({"has_own_lm_head": True}, "has_own_lm_head True"),
        ({"input_embedding_scale": "large"}, "input_embedding_scale 'large'"),
    ],
)
def test_what_we_cannot_compute_is_named_and_not_called_damaged(change, words, run, store, tmp_path):
    config, weights = exported(run, tmp_path / "e")
    refusal = train.refusal("eval", saved(tmp_path / "theirs", config | change, weights), store=store.path)
    assert words in refusal and "restore" not in refusal


@pytest.mark.parametrize("seed", range(6))
def test_any_unknown_key_or_tensor_is_refused_by_name(seed, run, store, tmp_path):
    rng = random.Random(seed)
    config, weights = exported(run, tmp_path / "e")
    name = "".join(rng.choices(string.ascii_lowercase, k=8))
    tensor = f"{rng.choice(['', 'layers.0.', 'layers.1.self_attn.'])}{name}.weight"
    with_tensor = saved(tmp_path / "tensor", config, weights | {tensor: torch.ones(2)})
    assert f"tensor {tensor}, which is not supported" in train.refusal("eval", with_tensor, store=store.path)
    section = (config, config["dflash_config"], config["rope_parameters"])[seed % 3]
    section[name] = rng.choice([True, False, 0, 2.5, "on", [1]])
    assert f"has {name} " in train.refusal("eval", saved(tmp_path / "key", config, weights), store=store.path)


def test_two_sets_of_a_drafters_weights_are_refused(run, store, tmp_path):
    exported(run, tmp_path)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "model-00001-of-00001.safetensors")
    assert "twice, once in model.safetensors" in train.refusal("eval", tmp_path, store=store.path)
