"""Images, on SmolVLM-256M-Instruct and pictures that are drawn here: shapes, bar charts and signs.

    python tests/bench/images.py FOLDER STAGE...

data        The target answers questions about pictures, and the same questions about words alone. It makes the stores
            `pictures`, `text` and `test` in FOLDER, for docs/studies/images.toml.
states      Each held-out document's states against the target's own forward pass, and two rows with one question.
codecs      Each codec's error on image tokens and on text tokens.
rate        Extraction against a bare forward pass over pictures that are processed already.
memory      The peak memory of `run` on a tiny target, with more and more pictures.
"""

import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_extract.write.shards import ShardMaker
from dflash_shared import open_store
from support.helpers import arguments, extract, read_lines, write_rows
from support.pictures import COLOURS, WORDS, Reference, encoded, make_vision_target, picture, row

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}  # 64 tokens. By default a picture takes 13 tiles, and 13 times as long
FLAGS = {"model": MODEL, "processor_kwargs": json.dumps(ONE_TILE)}
QUESTIONS = ["Describe this image in detail.", "What can you see here? Explain.", "Write a detailed description."]
CODINGS = {"int8": {"codec": "int8"}, "int4": {"codec": "int4"}, "int2": {"codec": "int2"}}
CODINGS |= {f"{bits}-bits": {"bits": bits} for bits in (1.5, 0.6)}


def data(folder):
    (folder / "png").mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for name, seeds in {"test": range(1000, 1100), "pictures": range(600), "text": range(600)}.items():
        prompts = []
        for seed in seeds:
            if name == "text":
                kind, words = ["drawing of shapes", "bar chart", "sign"][seed % 3], " ".join(rng.sample(WORDS, 3))
                prompts.append({"prompt": f"A {rng.choice(COLOURS)} {kind} says '{words}'. {rng.choice(QUESTIONS)}"})
            else:
                picture(seed).save(folder / f"png/{seed}.png")
                prompts.append({"prompt": rng.choice(QUESTIONS), "image": f"png/{seed}.png"})
        flags, answers = FLAGS | {"dtype": "bfloat16"}, folder / f"{name}-answers.jsonl"
        extract("generate", data=write_rows(folder / f"{name}.jsonl", prompts), out=answers, max_new_tokens=96, **flags)
        share = 1 if name == "test" else 0.02
        print(extract("run", data=answers, store=folder / name, codec="bf16", val_fraction=share, **flags), end="")


def own_inputs(reference, folder, prompt, tokens=None):
    """The processor's own inputs for a prompt, followed by the rest of a document's tokens."""
    inputs = reference.inputs(row([Image.open(folder / prompt["image"]), prompt["prompt"]])["messages"], prompt=True)
    if tokens is not None:
        assert tokens[: inputs["input_ids"].shape[1]].tolist() == inputs["input_ids"][0].tolist()
        inputs |= {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]}
    return inputs


def errors(found, expected):
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def states(folder):
    prompts = read_lines(folder / "test.jsonl")[:16]
    answers = write_rows(folder / "few.jsonl", read_lines(folder / "test-answers.jsonl")[:16])
    extract("run", data=answers, store=folder / "few", codec="bf16", val_fraction=0, **FLAGS)
    store, reference = open_store(folder / "few"), Reference(MODEL, **ONE_TILE)
    found = []
    for document, prompt in zip(store.documents(), prompts, strict=True):
        own, _ = reference.states(own_inputs(reference, folder, prompt, document.tokens), store.layers)
        found.append(errors(document.hidden, own))
    print(f"one tile: the worst document's mean error is {max(each.mean() for each in found):.2%}", end=", ")
    print(f"and the worst token's {max(each.max() for each in found):.2%}")

    # At the processor's own size, with its tiles.
    rows = [
        row(["Look at the picture that follows this sentence. " * 2, picture(n), "What is it?"], "Art.") for n in (0, 1)
    ]
    data = write_rows(folder / "pair.jsonl", rows)
    facts = extract.json("run", model=MODEL, data=data, store=folder / "pair", codec="bf16", val_fraction=0)
    store, reference = open_store(folder / "pair"), Reference(MODEL)
    one, other = store.documents()
    for document, each in zip((one, other), rows, strict=True):
        own, _ = reference.states(reference.inputs(each["messages"]), store.layers)
        print(f"13 tiles: the worst token's error is {errors(document.hidden, own[: len(document.tokens)]).max():.2%}")
    first_image_token = int((one.tokens == reference.model.config.image_token_id).int().argmax())
    print(
        f"two rows with equal tokens ({torch.equal(one.tokens, other.tokens)}), {len(one.tokens)} each, share "
        f"{facts['tokens'] - facts['stored_tokens']} of the {first_image_token} before the picture; their answers' "
        f"states are {errors(one.hidden, other.hidden)[one.loss_mask].mean():.0%} apart"
    )


def codecs(folder):
    """A copy fits its tables to the same sample as an extraction would. They are tried on the held-out documents."""
    test = list(open_store(folder / "test").documents("val"))
    hidden = torch.cat([document.hidden[1:] for document in test])
    is_image = torch.cat([document.tokens[1:] for document in test]) == 49190
    print(
        "norms by layer: image", hidden[is_image].norm(dim=-1).mean(0), "text", hidden[~is_image].norm(dim=-1).mean(0)
    )
    # Both kinds of row, with pictures in one of 31.
    rare = read_lines(folder / "text-answers.jsonl") + read_lines(folder / "pictures-answers.jsonl")[:20]
    extract(
        "run",
        data=write_rows(folder / "rare.jsonl", rare),
        store=folder / "rare",
        codec="bf16",
        dtype="bfloat16",
        **FLAGS,
    )
    for fitted_to in ("pictures", "rare", "text"):
        for name, flags in CODINGS.items():
            shutil.rmtree(copy := folder / f"{fitted_to}-{name}", ignore_errors=True)
            extract("convert", folder / fitted_to, copy, **flags)
            codec = (store := open_store(copy)).parts[0].codec("train", store.layers)
            found = errors(codec.decode(codec.encode(hidden)), hidden)
            print(
                f"fitted to {fitted_to}, {name}: image {found[is_image].mean():.1%}, text {found[~is_image].mean():.1%}"
            )


def rate(folder):
    answers = write_rows(folder / "rate.jsonl", read_lines(folder / "test-answers.jsonl")[:32])
    fill, seconds = ShardMaker.fill, {"extraction": [], "bare": []}

    def timed_fill(*given):
        began = time.perf_counter()
        fill(*given)
        seconds["extraction"].append(time.perf_counter() - began)

    reference = Reference(MODEL, torch.bfloat16, **ONE_TILE)
    tokens = [torch.tensor(each["input_ids"]) for each in read_lines(answers)]
    pixels = [
        own_inputs(reference, folder, prompt)["pixel_values"] for prompt in read_lines(folder / "test.jsonl")[:32]
    ]
    by_length = np.argsort(list(map(len, tokens))).reshape(-1, 8)
    for _ in range(3):
        shutil.rmtree(store := folder / "rate", ignore_errors=True)
        with mock.patch.object(ShardMaker, "fill", timed_fill):
            extract("run", data=answers, store=store, dtype="bfloat16", val_fraction=0, **FLAGS)
        began = time.perf_counter()
        for batch in by_length:
            ids = torch.nn.utils.rnn.pad_sequence([tokens[n] for n in batch], batch_first=True)
            with torch.inference_mode():  # with no LM head, codec or files
                reference.model.model(
                    input_ids=ids, pixel_values=torch.cat([pixels[n] for n in batch]), use_cache=False
                )
        seconds["bare"].append(time.perf_counter() - began)
    print(
        seconds, f"extraction runs at {np.median(seconds['bare']) / np.median(seconds['extraction']):.0%} of the rate"
    )


def memory(folder):
    (folder / "noise").mkdir(parents=True, exist_ok=True)
    model = make_vision_target(folder / "tiny", "qwen3_vl")
    for count in (500, 5000):
        for number in range(count):  # 200 kB each
            pixels = np.random.default_rng(number).integers(256, size=(256, 256, 3), dtype=np.uint8)
            (folder / f"noise/{number}.bmp").write_bytes(encoded(Image.fromarray(pixels), "BMP"))
        rows = [{"prompt": "What?", "completion": "Noise.", "image": f"noise/{n}.bmp"} for n in range(count)]
        shutil.rmtree(store := folder / "tiny-store", ignore_errors=True)
        flags = {"model": model, "data": write_rows(folder / "noise.jsonl", rows), "store": store, "shard_tokens": 8192}
        program = "import resource, sys; from dflash_extract.cli import app; app(standalone_mode=False); "
        program += "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, 'MB at the peak')"
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", program, *arguments("run", **flags)], check=True)
        print(f"{count} pictures in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    for stage in sys.argv[2:]:
        {each.__name__: each for each in (data, states, codecs, rate, memory)}[stage](Path(sys.argv[1]))
