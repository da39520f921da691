import pytest
import torch
import transformers

from dflash_extract.settings import ModelSettings
from dflash_extract.target.embedding_and_head import measure_embedding, measure_head
from dflash_extract.target.pretrained import PretrainedTarget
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
    head = measure_head(shallow, CPU, pretrained)
    assert embedding.scale == pytest.approx(embedding_scale)
    assert (head.scale, head.cap) == (pytest.approx(logit_scale), cap)
    whole = load_target(tmp_path)
    assert torch.equal(embedding.weight, whole.get_input_embeddings().weight)
    assert torch.equal(head.weight, whole.get_output_embeddings().weight)
