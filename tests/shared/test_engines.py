"""The allow lists. Each expectation was read from the engine's source, apart from the script that derives them."""

import pytest
import transformers

from dflash_shared.engines import Family, architectures_of

SERVERS = {"vllm", "sglang", "llama.cpp"}


def servers_of(config):
    return SERVERS.intersection(Family("a/b", config["model_type"], architectures_of(config)).engines)


@pytest.mark.parametrize(
    ("model_type", "architecture", "expected"),
    [
        ("qwen3", "Qwen3ForCausalLM", SERVERS),
        ("qwen3_5", "Qwen3_5ForConditionalGeneration", SERVERS),
        ("qwen3_5_text", "Qwen3_5ForCausalLM", SERVERS),
        ("gpt_oss", "GptOssForCausalLM", SERVERS),
        ("mixtral", "MixtralForCausalLM", {"llama.cpp"}),  # which runs it as a Llama
        ("olmo2", "Olmo2ForCausalLM", {"vllm"}),  # in its Transformers backend
        ("gemma", "GemmaForCausalLM", set()),  # that backend would give the drafter a scaled embedding
        ("gptj", "GPTJForCausalLM", set()),  # or find no `embed_tokens`
        ("qwen3_vl", "Qwen3VLForConditionalGeneration", {"vllm", "llama.cpp"}),  # SGLang's decoder lacks the setter
        ("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", {"vllm"}),
        ("falcon", "FalconForCausalLM", set()),
    ],
)
def test_a_class_and_its_model_type_have_the_same_servers(model_type, architecture, expected):
    assert servers_of({"model_type": model_type, "architectures": [architecture]}) == expected
    assert servers_of({"model_type": model_type}) == expected


def test_servers_go_by_the_class_and_python_by_the_model_type():
    assert Family("a/b", "kimi_k2", ["DeepseekV3ForCausalLM"]).engines == ["vllm", "sglang"]
    assert Family("a/b", "llama", ["HomeMadeForCausalLM"]).engines == ["dflash", "transformers"]
    assert Family("a/b", "home_made", ["HomeMadeForCausalLM"]).engines == []


@pytest.mark.parametrize(("text_type", "is_served"), [("llama", True), ("gemma2", False)])
def test_a_wrapper_is_served_by_vllm_only_around_a_text_model_that_is(text_type, is_served):
    config = transformers.LlavaConfig(text_config={"model_type": text_type}).to_dict()
    assert ("vllm" in servers_of(config | {"architectures": ["LlavaForConditionalGeneration"]})) == is_served


def test_llama_cpp_converts_a_wrapper_as_the_class_that_its_text_config_names():
    config = {"model_type": "idefics3", "architectures": ["Idefics3ForConditionalGeneration"]}
    assert servers_of(config | {"text_config": {"model_type": "llama"}}) == set()
    assert servers_of(config | {"text_config": {"architectures": ["VLlama3ForCausalLM"]}}) == {"llama.cpp"}
