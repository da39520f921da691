import pytest
import torch
import transformers

from dflash_extract.checkpoint.loading import measure_embedding, measure_lm_head
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.settings import ModelSettings
from dflash_shared.errors import DFlashError
from support.forward import CPU
from support.helpers import WIDTH, load_target, make_target


@pytest.mark.parametrize(
    ("family", "embedding_scale", "logit_scale", "cap"),
    [("llama", 1, 1, None), ("gemma2", WIDTH**0.5, 1, 1.5), ("granite", 1, 0.25, None)],
)
def test_one_layer_of_the_target_is_enough_to_measure_them(family, embedding_scale, logit_scale, cap, tmp_path):
    """Granite's embedding multiplier is applied outside its embedding module, and so does not count."""
    make_target(tmp_path, family, tokenizer=False)
    pretrained = PretrainedTarget(ModelSettings(model=str(tmp_path)))
    pretrained.config.num_hidden_layers = 1
    shallow = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, config=pretrained.config)
    assert len(shallow.model.layers) == 1

    embedding = measure_embedding(shallow, pretrained)
    head = measure_lm_head(shallow, CPU, pretrained)
    assert embedding.scale == pytest.approx(embedding_scale)
    assert (head.scale, head.cap) == (pytest.approx(logit_scale), cap)
    full = load_target(tmp_path)
    assert torch.equal(embedding.weight, full.get_input_embeddings().weight)
    assert torch.equal(head.weight, full.get_output_embeddings().weight)


def test_an_embedding_that_is_more_than_a_scale_is_refused(target):
    model = load_target(target)
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: torch.nn.functional.normalize(rows, dim=-1))
    with pytest.raises(DFlashError, match="its embedding is more than a table"):
        measure_embedding(model, PretrainedTarget(ModelSettings(model=str(target))))


@pytest.mark.parametrize("family", ["gemma2", "granite", "phi"])
def test_rounding_to_bfloat16_is_no_difference(family, tmp_path):
    model = load_target(make_target(tmp_path, family, tokenizer=False)).bfloat16()
    pretrained = PretrainedTarget(ModelSettings(model=str(tmp_path)))
    assert measure_embedding(model, pretrained).weight.dtype == torch.bfloat16
    assert measure_lm_head(model, CPU, pretrained).weight.dtype == torch.bfloat16
