"""Run by vLLM's Python: score lattices with vLLM's own LiLiCorr head, built from an export.

Usage: lilicorr_head.py EXPORT INPUTS OUTPUT. INPUTS is a safetensors file with the arguments of the head.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.models.lilicorr import LiLiCorrHead

export, inputs, output = map(Path, sys.argv[1:])
config = json.loads((export / "config.json").read_text())
weights = load_file(export / "model.safetensors")
own_weights = {name.removeprefix("lilicorr."): weights[name] for name in weights if name.startswith("lilicorr.")}

with set_current_vllm_config(VllmConfig()), torch.no_grad():
    init_distributed_environment(1, 0, f"file://{output}.rendezvous", 0, backend="gloo")
    initialize_model_parallel()
    head = LiLiCorrHead(
        model_hidden_size=config["hidden_size"],
        block_size=config["block_size"],
        rms_norm_eps=config["rms_norm_eps"],
        config=config["dflash_config"],
    )
    head.load_state_dict(own_weights)
    head.materialize_inference_buffers(torch.device("cpu"), torch.float32)
    for module in head.modules():
        if hasattr(module, "quant_method"):  # a linear layer, which now chooses its kernel
            module.quant_method.process_weights_after_loading(module)
    save_file({"scores": head.forward(**load_file(inputs))}, output)
