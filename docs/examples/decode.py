"""Speculative decoding with an exported drafter, by the DFlash authors' package, timed against plain decoding.

pip install --no-deps dflash==0.1.0
python decode.py TARGET DRAFTER "A question" ...
"""

import argparse
import logging
import time
import warnings

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

ROUNDS = 3


def decode(target_name: str, drafter_folder: str, questions: list[str], max_new_tokens: int) -> None:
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

    def answer(question: str, block_size: int) -> tuple[list[int], int, float]:
        """Return the answer's tokens, the passes of the target and the seconds. A block of 1 is plain decoding."""
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        stops = [tokenizer.eos_token_id]
        began = time.perf_counter()
        result = dflash.model.dflash_generate(
            drafter, target, prompt.to(device), max_new_tokens, stops, block_size=block_size, return_stats=True
        )
        tokens = result.output_ids[0, prompt.shape[1] :].tolist()
        return tokens, 1 + len(result.acceptance_lengths), time.perf_counter() - began

    for question in questions:  # this also warms up
        tokens, passes, _ = answer(question, drafter.block_size)
        print(tokenizer.decode(tokens, skip_special_tokens=True))
        print(f"[{len(tokens)} tokens in {passes} passes of the target]")

    def tokens_per_second(block_size: int) -> float:
        tokens, _, seconds = zip(*(answer(question, block_size) for question in questions), strict=True)
        return sum(map(len, tokens)) / sum(seconds)

    ratios = sorted(tokens_per_second(drafter.block_size) / tokens_per_second(1) for _ in range(ROUNDS))
    print(
        f"With the drafter, decoding in PyPI dflash runs at {ratios[ROUNDS // 2]:.2f} times the speed without it "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f} over {ROUNDS} rounds)."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer questions greedily, with a drafter and without.")
    parser.add_argument("target", help="the target's Hub id or folder")
    parser.add_argument("drafter", help="a folder that `dflash-train export` wrote")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()

    transformers.logging.disable_progress_bar()
    for name in ("torchao", "torch.utils._pytree"):  # importing torchao warns of extensions that are not used here
        logging.getLogger(name).setLevel(logging.ERROR)
    # dflash 0.1.0 calls the target with an argument that transformers has renamed, and still accepts.
    warnings.filterwarnings("ignore", message="`past_key_values` is deprecated", category=FutureWarning)
    decode(options.target, options.drafter, options.questions, options.max_new_tokens)
