"""Every causal and multimodal family of the installed transformers, as a tiny random model.

A family must equal its own forward pass unless `REFUSED` lists it, so one that a new release adds is never skipped.
"""

import pytest
import torch
from safetensors.torch import save_file

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_extract.settings import ExtractSettings, ModelSettings
from dflash_shared.errors import DFlashError
from support.forward import own_forward_pass
from support.tiny_families import FAMILIES, LAYERS, tiny_config, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # old families warn of much
ANCHORS = list(range(LAYERS - 1))
DOCUMENTS = [torch.arange(20, 33), torch.arange(90, 84, -1)]  # the first is longer than a sliding window

_FAMILIES_BY_REASON = {
    "give a causal LM": """florence2 pix2struct pp_formulanet t5gemma2 udop vision-encoder-decoder musicgen
        musicgen_melody evolla shieldgemma2""",
    "cannot run it on tokens alone": "gemma4_assistant gemma4_unified_assistant idefics kosmos-2 voxtral_realtime",
    "not one stack of layers over tokens": "blt pi0 pi05",
    "because neither vLLM": "gemma3n gemma3n_text hy_v4 hy_v4_vl longcat_flash xlm",
    "runs some layers several times": "inkling2_loop inkling2_loop_text",
    "layers are not in one list": "hrm_text",
    "do not give each token one state of the embedding's size": "cpmant reformer xlnet",
    "depend on later tokens": "paligemma",
    "embedding is not one table": "kyutai_speech_to_text",
    "names no LM head": "blip",
    "head does not read one state for each token": "diffusion_gemma prophetnet",
    "logits are not a scaled or capped output": "chameleon dory",
    "requires the timm library": "fast_vlm perception_lm",
}
REFUSED = {family: reason for reason, families in _FAMILIES_BY_REASON.items() for family in families.split()}
# transformers cannot build these here, so their checkpoint is a config and no weights.
UNBUILT = {"evolla", "fast_vlm", "gemma3n", "musicgen", "musicgen_melody", "perception_lm"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def load(folder):
    pretrained = PretrainedTarget(ModelSettings(model=str(folder)))
    pretrained.require_served()
    return TransformersRunner(pretrained, ANCHORS, ["cpu"], ExtractSettings.model_construct())


def test_no_family_is_left_out():
    assert len(FAMILIES) > 250
    assert UNBUILT <= set(REFUSED) <= set(FAMILIES)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in REFUSED])
def test_a_family_equals_its_own_forward_pass(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    target = load(tmp_path)
    states = target.forward(DOCUMENTS)

    expected = [own_forward_pass(model, document, ANCHORS) for document in DOCUMENTS]
    found = {
        "embedding": target.embedding(torch.cat(DOCUMENTS)),
        "hidden": states.hidden,
        "logits": target.lm_head(states.final),
    }
    for name, ours in found.items():
        theirs = torch.cat([getattr(each, name) for each in expected])
        assert ours.shape == theirs.shape, name
        assert ((ours - theirs).norm(dim=-1) < 1e-4 * theirs.norm(dim=-1)).all(), name


@pytest.mark.parametrize("family", REFUSED)
def test_a_family_is_refused_with_its_reason(family, tmp_path):
    if family in UNBUILT:
        tiny_config(family).save_pretrained(tmp_path)
        save_file({}, tmp_path / "model.safetensors")
    else:
        tiny_model(family).save_pretrained(tmp_path)
    with pytest.raises(DFlashError, match=REFUSED[family]):
        load(tmp_path)
