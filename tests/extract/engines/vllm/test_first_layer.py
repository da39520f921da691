import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_extract.engines.vllm.runner import run_first_layer
from dflash_extract.settings import ExtractSettings, ModelSettings
from support.forward import CPU, own_forward_pass
from support.fp8_models import make_fp8_target
from support.helpers import load_target, make_target
from support.tiny_families import tiny_model

PROBE = torch.arange(20, 33)


def first_layer_of(folder):
    return run_first_layer(PretrainedTarget(ModelSettings(model=str(folder))), CPU, PROBE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["granite", "gemma2", "gemma4", "qwen3_5_moe", "deepseek_v3", "deepseek_v4", "ergo"])
def test_one_layer_gives_what_the_full_model_does(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    states, _, embedding, lm_head = first_layer_of(tmp_path)
    own = own_forward_pass(model, PROBE, [0])
    torch.testing.assert_close(states, own.hidden[:, 0])
    torch.testing.assert_close(embedding(PROBE), own.embedding)

    full = TransformersRunner(
        PretrainedTarget(ModelSettings(model=str(tmp_path))), [0], ["cpu"], ExtractSettings.model_construct()
    )
    torch.testing.assert_close(lm_head(full.forward([PROBE]).final), own.logits, rtol=1e-4, atol=1e-4)


def test_no_weight_of_a_later_layer_is_needed(tmp_path):
    model = load_target(make_target(tmp_path, tokenizer=False))
    expected = own_forward_pass(model, PROBE, [0]).hidden[:, 0]
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: each.clone() for name, each in weights.items() if "layers." not in name or "layers.0." in name}
    save_file(kept, tmp_path / "model.safetensors")
    torch.testing.assert_close(first_layer_of(tmp_path)[0], expected)


def test_an_fp8_layer_is_dequantised(tmp_path):
    model = make_fp8_target(tmp_path, "qwen3")
    torch.testing.assert_close(first_layer_of(tmp_path)[0], own_forward_pass(model, PROBE, [0]).hidden[:, 0])
