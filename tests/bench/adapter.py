"""A drafter for a LoRA-tuned SmolLM2: a store made from the adapter's folder, against one from the merged model.

    python tests/bench/adapter.py --work FOLDER

The adapter is tuned for a few steps to answer in capitals. The same command again skips work that is done.
"""

import argparse
import sys
from pathlib import Path

import peft
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_shared import open_store
from support.forward import own_forward_pass
from support.helpers import REAL_MODEL, ROOT, extract, load_target, read_lines, train

PROMPTS = ROOT / "docs/examples/prompts.jsonl"
TUNING_STEPS = 16
DRAFTER = {"config": ROOT / "docs/examples/demo.toml", "steps": 60}


def tune(work):
    """Save the adapter, and the model that peft merges it into."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_target(REAL_MODEL), config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for row in read_lines(PROMPTS)[:TUNING_STEPS]:
        answer = {"role": "assistant", "content": "YOU ASK: " + row["messages"][-1]["content"].upper()}
        tokens = tokenizer.apply_chat_template([*row["messages"], answer], return_tensors="pt")["input_ids"]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(work / "adapter")
    tokenizer.save_pretrained(work / "merged")
    model.merge_and_unload().save_pretrained(work / "merged")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    work = parser.parse_args().work
    if not (work / "merged/model.safetensors").exists():
        tune(work)
    answers = work / "answers.jsonl"
    extract("generate", model=work / "adapter", data=PROMPTS, sample=48, max_new_tokens=32, out=answers)
    stores = {}
    for name, model in {"adapter": work / "adapter", "merged": work / "merged", "base": REAL_MODEL}.items():
        extract("run", model=model, data=answers, store=work / f"{name}-store", codec="bf16", val_fraction=0.25)
        stores[name] = open_store(work / f"{name}-store")

    states = {name: torch.cat([each.hidden.float() for each in store.documents()]) for name, store in stores.items()}
    store = stores["adapter"]
    unmerged = peft.PeftModel.from_pretrained(load_target(REAL_MODEL), work / "adapter").get_base_model()
    passes = [own_forward_pass(unmerged, each.tokens, store.layers) for each in store.documents()]
    states["unmerged PeftModel"] = torch.cat([each.hidden for each in passes])
    ours = states.pop("adapter")
    print(f"relative difference of the adapter's store, over {len(ours):,} tokens and {len(store.layers)} layers")
    for name, theirs in states.items():
        errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
        print(f"  {name}: mean {errors.mean():.2g}, largest {errors.max():.2g}")

    train("run", store=store.path, out=work / "run", **DRAFTER)
    for name in ("adapter", "merged"):
        scores = train.json("eval", work / "run", store=stores[name].path)
        print(f"acceptance length on the {name} store: {scores['acceptance_length']:.4f}")


if __name__ == "__main__":
    main()
