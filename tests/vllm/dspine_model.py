"""Run by vLLM's Python: draft with vLLM's own DSpine module, built from an export.

Usage: dspine_model.py EXPORT INPUTS OUTPUT. The decoder layers are DFlash's and need a running engine, so INPUTS has
each one's output, and OUTPUT gets the input that vLLM gave it.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models import qwen3_dspine

export, inputs_file, output = map(Path, sys.argv[1:])
config = json.loads((export / "config.json").read_text())
own = config["dflash_config"]
weights = load_file(export / "model.safetensors")
inputs = load_file(inputs_file)
layers, blocks, slots, _ = inputs["layer_outputs"].shape
layer_inputs = []


def layer(positions, hidden_states, residual):
    layer_inputs.append(hidden_states)
    return inputs["layer_outputs"][len(layer_inputs) - 1].flatten(0, 1), None


with set_current_vllm_config(VllmConfig()), torch.no_grad():
    init_distributed_environment(1, 0, f"file://{output}.rendezvous", 0, backend="gloo")
    initialize_model_parallel()
    injection = qwen3_dspine.AdjacentCausalInjection(
        hidden_size=config["hidden_size"], transfer_dim=own["transfer_dim"], message_dim=own["message_dim"],
        num_layers=layers, block_size=slots, params_dtype=torch.float32, quant_config=None,
        eps=own["transfer_space_eps"], prefix="",
    )  # fmt: skip
    injection.load_state_dict({name[10:]: weights[name] for name in weights if name.startswith("injection.")})
    norm = RMSNorm(config["hidden_size"], config["rms_norm_eps"])
    norm.weight.copy_(weights["norm.weight"])
    for module in injection.modules():
        if hasattr(module, "quant_method"):  # a linear layer, which now chooses its kernel
            weight = module.weight
            module.quant_method.process_weights_after_loading(module)
            module.weight = weight  # a CPU's kernel frees it, and the refinement reads it

    codebook, anchors = weights["transfer_codebook"].float(), inputs["anchor_tokens"]
    model = SimpleNamespace(injection=injection, transfer_codebook=codebook, layers=[layer] * layers, norm=norm)
    embedded = torch.zeros(blocks * slots, config["hidden_size"])
    hidden, last = qwen3_dspine.DSpineQwen3Model.forward(model, anchors.repeat_interleave(slots), None, embedded)
    hidden, last = (each.view(blocks, slots, -1)[:, 1:] for each in (hidden, last))

    candidates = (hidden @ inputs["lm_head"].T).topk(own["transition_top_k"]).indices
    lm_head = SimpleNamespace(weight=inputs["lm_head"], tp_size=1)
    scores = qwen3_dspine._score_transitions(injection, norm, lm_head, codebook, candidates, last, anchors, layers - 1)
    save_file({"layer_inputs": torch.stack(layer_inputs), "candidates": candidates, "scores": scores.clone()}, output)
