"""A real OpenAI-compatible server on loopback: llama.cpp's, with SmolLM2."""

import json
import os
import subprocess
import time
from pathlib import Path

import gguf
import transformers
import urllib3
from safetensors.torch import load_file
from transformers.utils import cached_file

from support.helpers import REAL_MODEL
from support.s3 import free_ports

KEY = "a-dummy-key"


def write_gguf(file, layers):
    """Convert the real model's first `layers` layers to llama.cpp's format, in float16."""
    config = transformers.AutoConfig.from_pretrained(REAL_MODEL, num_hidden_layers=layers)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    merges = json.loads(Path(cached_file(REAL_MODEL, "tokenizer.json")).read_bytes())["model"]["merges"]
    ids = list(range(len(tokenizer)))
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in ids])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(cached_file(REAL_MODEL, "model.safetensors")).items():
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if not gguf_name:  # it belongs to a layer that is left out
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(gguf_name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


class Server:
    """A llama-server process that asks for `KEY`. It keeps its port when it is stopped and started again."""

    def __init__(self, model_file):
        self.file = model_file
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        """Return once the model is loaded, or raise with the end of the server's log."""
        command = ["llama-server", "--model", self.file, "--host", "127.0.0.1", "--port", str(self.port), "--jinja"]
        command += ["--ctx-size", "1024", "--no-webui", "--offline", "--parallel", "4", "--threads", "1"]
        with self.file.with_suffix(".log").open("ab") as log:
            self.process = subprocess.Popen(command, env=os.environ | {"LLAMA_API_KEY": KEY}, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if urllib3.request("GET", f"{self.url}/health", retries=False).status == 200:
                    return
            except urllib3.exceptions.HTTPError:
                pass
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(self.file.with_suffix(".log").read_text()[-2000:])

    def stop(self):
        self.process.kill()
        self.process.wait()
