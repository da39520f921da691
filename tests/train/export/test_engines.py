"""Which targets each engine is refused for. The facts come from reading the engines' source."""

import pytest

from dflash_train.export.engines import ENGINES, why_engine_refuses
from dflash_train.run.folder import run_at

ALL = {engine for layout in ENGINES.values() for engine in layout}
PYTHON = {"dflash", "transformers"}


@pytest.fixture
def refusals(run):
    """Returns each refusing engine's reason, for a drafter of a kind and a target with some changes."""
    info = run_at(run)

    def of(kind="dflash", shape=None, **changes):
        drafter = info.drafter.model_copy(update={"drafter": kind, "head_dim": 64, "width": 512, "rank": 8})
        drafter = drafter.model_copy(update=shape)
        target = info.target.model_copy(update={"architectures": []} | changes)  # so the model type decides
        reasons = {engine: why_engine_refuses(engine, drafter, target) for engine in ALL}
        return {engine: why for engine, why in reasons.items() if why}

    return of


@pytest.mark.parametrize(
    ("model_type", "serving"),
    [
        ("llama", ALL),
        ("qwen3", ALL),
        ("qwen3_5_text", {"vllm", "sglang", "llama.cpp", "transformers"}),
        ("gemma4_text", ALL - {"tensorrt-llm"}),
        ("phi3", {"vllm", "sglang"} | PYTHON),
        ("deepseek_v3", {"vllm", "sglang"} | PYTHON),
        ("qwen3_vl_moe", {"vllm", "sglang", "dflash"}),
        ("deepseek_v4", {"vllm", "llama.cpp"}),
        ("kimi_linear", {"vllm"}),
        ("glm5_next", {"vllm", "sglang"}),
        ("qwen4_exp", {"sglang"}),
        ("inkling_text", PYTHON),
        ("muse_glimmer", {"vllm", "llama.cpp"} | PYTHON),
        ("granitemoehybrid", {"llama.cpp", "transformers"}),
        ("granite", {"vllm", "llama.cpp"} | PYTHON),
        ("gemma3_text", PYTHON),
        ("mixtral", {"llama.cpp"} | PYTHON),
        ("glm4_moe", PYTHON),
        ("glm4_moe_lite", {"sglang"} | PYTHON),
        ("qwen2_moe", {"vllm"} | PYTHON),
        ("qwen3_vl", {"vllm", "llama.cpp", "dflash"}),
        ("mistral3", {"vllm"} | PYTHON),
        ("llama_like", set()),
    ],
)
def test_a_target_is_served_by_just_the_engines_that_give_its_stored_states(refusals, model_type, serving):
    found = refusals(model_type=model_type)
    assert set(found) == ALL - serving
    assert all("this target's stored states" in why for why in found.values())


@pytest.mark.parametrize("model_type", ["deepseek_v4", "kimi_linear"])
def test_sglang_takes_some_targets_states_for_dspark_alone(refusals, model_type):
    assert "sglang" not in refusals("dspark", model_type=model_type)
    assert "not known to give a dflash2" in refusals("dflash2", model_type=model_type)["sglang"]


def test_sglang_is_refused_for_dspark_and_lilicorr_where_the_target_scales_its_embedding(refusals):
    assert set(refusals("lilicorr")) == PYTHON | {"tensorrt-llm"}
    assert "unscaled" in refusals("lilicorr", embedding_scale=8.0)["sglang"]
    assert "a second time" in refusals("dspark", embedding_scale=8.0)["sglang"]
    assert refusals("dflash", embedding_scale=8.0) == {}


def test_sglangs_exceptions_for_muse_glimmer_and_mistral(refusals):
    assert "sglang" not in refusals("dflash2", model_type="muse_glimmer")
    assert "sglang" not in refusals(model_type="mistral3", model="mistralai/Mistral-Small-4-119B")


@pytest.mark.parametrize(
    ("kind", "serving"),
    [("dflash", {"vllm"}), ("dflash2", {"vllm"}), ("lilicorr", set()), ("dspark", {"vllm", "sglang", "llama.cpp"})],
)
def test_drafting_from_the_anchors_slot_needs_an_engine_that_reads_that_key(refusals, kind, serving):
    assert set(refusals(kind, {"sample_from_anchor": True})) == ALL - serving


def test_attention_biases_need_an_engine_that_reads_them(refusals):
    assert set(refusals("dflash", {"attention_bias": True})) == {"llama.cpp", "tensorrt-llm", "transformers"}


@pytest.mark.parametrize(
    ("kind", "fits", "too_small"),
    [
        ("lilicorr", {"windows": [None] * 2}, {"windows": [None]}),
        ("lilicorr", {"width": 72}, {"width": 71}),
        ("dflash2", {"width": 272}, {"width": 271}),
    ],
)
def test_llama_cpp_needs_room_for_a_lattice(refusals, kind, fits, too_small):
    assert "llama.cpp" not in refusals(kind, fits)
    assert "it needs" in refusals(kind, too_small)["llama.cpp"]


@pytest.mark.parametrize(
    ("shape", "refusing"),
    [
        ({"windows": [8, None], "is_causal": False}, {"transformers", "tensorrt-llm"}),
        ({"windows": [8, None]}, {"transformers", "tensorrt-llm", "llama.cpp"}),
        ({"is_causal": True}, {"transformers", "tensorrt-llm"}),
    ],
)
def test_sliding_and_causal_layers(refusals, shape, refusing):
    assert set(refusals(shape=shape)) == refusing
