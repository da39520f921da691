"""Which targets each engine is refused for. The facts come from reading the engines' source."""

import pytest

from dflash_train.export.engines import ENGINES, why_engine_refuses
from dflash_train.formats.run_folder import read_run

OTHERS = {"llama.cpp", "dflash", "transformers"}
NO_STATES = "cannot take states"
STREAMS = "residual streams"


@pytest.fixture
def refusals(run):
    """Returns each refusing engine's reason, for a drafter of a kind and a target with some changes."""
    info = read_run(run)

    def of(kind="dflash", **changes):
        drafter = info.drafter.model_copy(update={"drafter": kind, "head_dim": 64})
        target = info.target.model_copy(update=changes)
        engines = [engine for layout in ENGINES.values() for engine in layout]
        reasons = {engine: why_engine_refuses(engine, drafter, target) for engine in engines}
        return {engine: why for engine, why in reasons.items() if why}

    return of


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("deepseek_v4", {"sglang": "only for dspark"} | dict.fromkeys(OTHERS, STREAMS)),
        ("kimi_linear", {"sglang": "only for dspark"}),
        ("glm5_next_text", dict.fromkeys(OTHERS, STREAMS)),
        ("qwen4_exp_text", {"vllm": NO_STATES} | dict.fromkeys(OTHERS, STREAMS)),
        ("inkling_text", {"vllm": NO_STATES, "sglang": NO_STATES}),
        ("muse_glimmer_text", {"sglang": "from another start"}),
        ("granitemoehybrid", {"vllm": NO_STATES, "sglang": NO_STATES}),
        ("granite", {"sglang": NO_STATES}),
        ("gemma3_text", {"vllm": NO_STATES, "sglang": NO_STATES, "llama.cpp": NO_STATES}),
        ("mixtral", {"vllm": NO_STATES, "sglang": NO_STATES}),
        ("glm4_moe", {"vllm": NO_STATES, "sglang": NO_STATES}),
        ("glm4_moe_lite", {"vllm": NO_STATES}),
        ("qwen2_moe", {"sglang": NO_STATES}),
        ("qwen3_vl", {"sglang": NO_STATES}),
        ("mistral3", {"sglang": NO_STATES}),
    ],
)
def test_a_target_is_refused_by_just_the_engines_that_cannot_give_its_stored_states(refusals, model_type, expected):
    found = refusals(model_type=model_type)
    assert set(found) == set(expected)
    assert all(words in found[engine] for engine, words in expected.items())


@pytest.mark.parametrize(
    "model_type", ["llama", "qwen3", "qwen3_5_text", "gemma4_text", "phi3", "deepseek_v3", "qwen3_vl_moe"]
)
def test_a_name_that_is_like_a_refused_one_is_not_refused(refusals, model_type):
    assert refusals(model_type=model_type) == {}


@pytest.mark.parametrize("model_type", ["deepseek_v4", "kimi_linear"])
def test_sglang_takes_some_targets_states_for_dspark_alone(refusals, model_type):
    assert "sglang" not in refusals("dspark", model_type=model_type)
    assert "only for dspark" in refusals("dflash2", model_type=model_type)["sglang"]


def test_sglang_is_refused_for_dspark_and_lilicorr_where_the_target_scales_its_embedding(refusals):
    assert set(refusals("lilicorr")) == OTHERS
    assert "unscaled" in refusals("lilicorr", embedding_scale=8.0)["sglang"]
    assert "a second time" in refusals("dspark", embedding_scale=8.0)["sglang"]
    assert refusals("dflash", embedding_scale=8.0) == {}


def test_sglangs_exceptions_for_muse_glimmer_and_mistral(refusals):
    assert "sglang" not in refusals("dflash2", model_type="muse_glimmer")
    assert refusals(model_type="mistral3", model="mistralai/Mistral-Small-4-119B") == {}
