"""Small checkpoints in the FP8 layout that Qwen publishes."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.helpers import SIZES

WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 64}
WIDE |= {"initializer_range": 0.02}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 256}


def make_fp8_target(folder, family):
    """Save an FP8 checkpoint, and return its model with the weights dequantised. qwen3_5 is multimodal."""
    torch.manual_seed(0)
    if family == "qwen3":
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**WIDE))
    else:
        config = transformers.Qwen3_5Config(text_config=WIDE | DELTA_NET, vision_config=TOWER)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    plain = []  # the layers that are not made of whole blocks, and so stay unquantised
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear):
            continue
        if any(size % 128 for size in layer.weight.shape):
            plain.append(name)
            continue
        scales = 2.0 ** torch.randint(-11, -8, [size // 128 for size in layer.weight.shape])
        spread = torch.kron(scales, torch.ones(128, 128))
        rounded = (layer.weight.data / spread).to(torch.float8_e4m3fn)
        weights |= {f"{name}.weight": rounded, f"{name}.weight_scale_inv": scales}
        layer.weight.data = rounded.float() * spread
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors")
    quantisation = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": plain}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return model.eval()


@torch.no_grad()
def state_error(store, model):
    """The largest, over the documents, of the states' distance from the model's own, as a share of their length."""
    errors = []
    for document in store.documents():
        outputs = model(document.tokens[None], output_hidden_states=True).hidden_states
        expected = torch.stack([outputs[layer + 1][0] for layer in store.layers], dim=1)
        errors.append(((document.hidden - expected).norm() / expected.norm()).item())
    return max(errors)
