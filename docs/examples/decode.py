"""Speculative decoding with an exported drafter, by the DFlash authors' package.

pip install --no-deps dflash==0.1.0
python decode.py TARGET DRAFTER "A question"
"""

import argparse
import logging
import time
import warnings

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer


def decode(target_name: str, drafter_folder: str, question: str, max_new_tokens: int) -> None:
    import dflash.model  # late, since it imports torchao where that is installed

    if torch.cuda.is_available():
        device = "cuda"
        dtype = torch.bfloat16
    else:
        device = "cpu"
        dtype = torch.float32
        dflash.model._cuda_time = time.perf_counter  # its own clock needs a GPU

    tokenizer = AutoTokenizer.from_pretrained(target_name)
    target = AutoModelForCausalLM.from_pretrained(target_name, dtype=dtype, device_map=device, use_kernels=False)
    drafter = dflash.model.DFlashDraftModel.from_pretrained(drafter_folder, dtype=dtype, device_map=device)

    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    result = dflash.model.dflash_generate(
        drafter, target, prompt.to(device), max_new_tokens, [tokenizer.eos_token_id], return_stats=True
    )
    answer = result.output_ids[0, prompt.shape[1] :]
    print(tokenizer.decode(answer, skip_special_tokens=True))
    print(f"[{len(answer)} tokens in {1 + len(result.acceptance_lengths)} passes of the target]")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question greedily, with a drafter.")
    parser.add_argument("target", help="the target's Hub id or folder")
    parser.add_argument("drafter", help="a folder that `dflash-train export` wrote")
    parser.add_argument("question")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()

    transformers.logging.disable_progress_bar()
    for name in ("torchao", "torch.utils._pytree"):  # importing torchao warns of extensions that are not used here
        logging.getLogger(name).setLevel(logging.ERROR)
    # dflash 0.1.0 calls the target with an argument that transformers has renamed, and still accepts.
    warnings.filterwarnings("ignore", message="`past_key_values` is deprecated", category=FutureWarning)
    decode(options.target, options.drafter, options.question, options.max_new_tokens)
