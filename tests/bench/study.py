"""Reproduce "Training settings", "Noise" and "Anchor layers" in docs/results.md, from public data.

    python tests/bench/study.py --work FOLDER --llama-cpp TREE [--target 135M] [STAGE ...]

TREE is a checkout of llama.cpp that is built natively in `build/`. Its converter needs sentencepiece. With no STAGE all
are run, for both targets, which takes many hours of one core. The same command again skips work that is done.

    bed      the test bed, from bed.py, with a copy of its training store at 0.6 bits
    sweeps   rates, recipe, noise, noise-coded and, for the 360M, choices, from docs/studies/
    layers   `dflash-train pilot` on 600 documents with 12 layers
    serve    each recipe's first seed in llama.cpp, with four speculative tokens, one thread and one request at a time
    tables   a table for each target, and the chart of noise against epochs

Drafters are served in bfloat16, with a draft vocabulary of 4,096 tokens. Seconds a step are CPU time: the median of 20
steps that the variants take in turn.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from huggingface_hub import snapshot_download

from bench.data import GSM8K
from dflash_shared import open_store
from dflash_shared.devices import pick_device
from dflash_train.data.batches import Batches
from dflash_train.run.resolve import resolve
from dflash_train.sweep.plan import read_sweep
from dflash_train.training.step import Trainer
from support.helpers import ROOT, arguments, train
from support.processes import BIN

STUDIES = ROOT / "docs/studies"
STAGES = ("bed", "sweeps", "layers", "serve", "tables")
PILOT_LAYERS = {"135M": "1,4,8,11,14,17,20,23,25,26,27,28", "360M": "1,4,8,12,15,19,22,25,27,28,29,30"}
DRAFT_VOCAB = 4096
SERVED = ("baseline", "defaults", "DSpark")  # llama.cpp has no DSpine
TIMED_STEPS = 20


def run(program, *words, **flags):
    subprocess.run([BIN / program, *arguments(*words, **flags)], check=True)


def model_of(target):
    return f"HuggingFaceTB/SmolLM2-{target}-Instruct"


def bed(target, options):
    run("python", ROOT / "tests/bench/bed.py", work=".", model=model_of(target), dtype="bfloat16", gsm8k=options.gsm8k)
    run("dflash-extract", "convert", "train", "coded", bits=0.6)


def sweeps(target, _options):
    for name in ["rates", "recipe", "noise", "noise-coded"] + ["choices"] * (target == "360M"):
        run("dflash-train", "sweep", STUDIES / f"{name}.toml", out=name)


def layers(target, _options):
    data = ["--data", "maths=train_maths.jsonl", "--data", "code=train_code.jsonl"]
    flags = {"layers": PILOT_LAYERS[target], "sample": 600, "val_fraction": 0.15, "dtype": "bfloat16", "codec": "bf16"}
    run("dflash-extract", "run", *data, model=model_of(target), store="sample", **flags)
    Path("sample.toml").write_text((STUDIES / "bed.toml").read_text() + 'precision = "bfloat16"\n')
    run("dflash-train", "pilot", store="sample", out="pilot", config="sample.toml", steps=250)


def seconds_a_step():
    """The variants take a step each in turn, so that a busy moment slows them alike. Reading counts too."""
    if not (file := Path("seconds.json")).exists():
        store, device = open_store("train"), pick_device("cpu")
        variants = read_sweep(str(STUDIES / "recipe.toml")).variants
        trainers = {each.name: Trainer(store, resolve(each.settings, store), device) for each in variants}
        batches = {name: Batches(store, trainer.settings) for name, trainer in trainers.items()}
        seconds = {name: [] for name in trainers}
        for step in range(1, TIMED_STEPS + 1):
            for name, trainer in trainers.items():
                start = time.process_time()
                trainer.step(step, batches[name](step))
                seconds[name].append(time.process_time() - start)
        file.write_text(json.dumps({name: statistics.median(own) for name, own in seconds.items()}))
    return json.loads(file.read_text())


def first_run(variant):
    planned = {each["name"]: each for each in json.loads(Path("recipe/sweep.json").read_text())["variants"]}
    return Path("recipe/runs", planned[variant]["runs"][0]["name"])


def costs_file(name):
    return Path(f"served/{name}.json")


def serve(target, options):
    def to_gguf(folder, file, *more):
        converter = options.llama_cpp / "convert_hf_to_gguf.py"
        if not Path(file).exists():
            run("python", converter, folder, *more, outtype="bf16", outfile=file)
        return file

    Path("served").mkdir(exist_ok=True)
    weights = snapshot_download(model_of(target), allow_patterns=["*.json", "model.safetensors", "*.txt"])
    engine = {"engine": "llama.cpp", "engine_path": options.llama_cpp / "build/bin/llama-server"}
    engine |= {"engine_args": "--threads 1", "model": to_gguf(weights, "served/target.gguf")}
    load = {"store": "test", "concurrency": 1, "speculative_tokens": 4, "prompts": 6, "max_new_tokens": 64, "rounds": 3}
    for name in SERVED:
        if not (file := costs_file(name)).exists():
            export = file.with_suffix("")
            run("dflash-train", "export", first_run(name), out=export, engine="llama.cpp", draft_vocab=DRAFT_VOCAB)
            drafter = to_gguf(export, f"{export}.gguf", "--target-model-dir", weights)
            run("dflash-train", "bench", export, engine_drafter=drafter, out=file, **engine, **load)


def lengths_in(sweep, **flags):
    """Each variant's rows of acceptance length, by source. None stands for both."""
    by_variant = {}
    for row in train.json("report", sweep, **flags)["rows"]:
        if row["measure"] == "acceptance length" and row["seeds"] and (row["source_name"] or not row["source"]):
            by_variant.setdefault(row["variant"], {})[row["source_name"]] = row
    return by_variant


def with_margin(row, key, sign=""):
    return "" if row[key] is None else f"{row[key]:{sign}.3f} ± {row[key + '_high'] - row[key]:.3f}"


def speed_up(name):
    if not costs_file(name).exists():
        return ""
    (ours,) = [row for row in json.loads(costs_file(name).read_text())["results"] if row["shape"]]
    return "{:.2f} ({:.2f} to {:.2f})".format(ours["speed_up"], *ours["interval"])


def tables(target, _options):
    print(f"\n| {target} | Seeds | Acceptance length | Gain | Maths | Code | Seconds a step | Speed-up |")
    print("|---" * 8 + "|")
    lengths, seconds = lengths_in("recipe"), seconds_a_step()
    baseline = lengths["baseline"][None]["value"]
    for name, rows in lengths.items():
        both, gain = rows[None], ""
        if both["difference"] is not None:
            margin = both["difference_high"] - both["difference"]
            gain = f"{both['difference'] / baseline:+.1%} ± {100 * margin / baseline:.1f}"
        cells = [name, both["seeds"], with_margin(both, "value"), gain]
        cells += [f"{rows[source]['value']:.3f}" for source in ("maths", "code")]
        cells += [f"{seconds[name]:.2f}", speed_up(name)]
        print("| " + " | ".join(map(str, cells)) + " |")


def noise_gains(sweep):
    """The default noise's gain over none, in percent, as (epochs, gain, low, high) for each number of epochs."""
    points = [(1, 0, 0, 0)]  # with no repeats, the default is no noise
    for name in lengths_in(sweep):
        if name.endswith(", default"):
            without = name.replace("default", "none")
            lengths = lengths_in(sweep, baseline=without)
            none, default = lengths[without][None], lengths[name][None]
            shares = [100 * default[f"difference{end}"] / none["value"] for end in ("", "_low", "_high")]
            print(f"{name}: {none['seeds']} seeds, {none['value']:.3f} against {default['value']:.3f}, gain", shares)
            points.append((int(name.split(", ")[1]), *shares))
    return points


def chart(curves):
    """An SVG of each curve's gain against epochs, with its 95% intervals."""

    def x(epochs):
        return 20 * epochs

    def y(gain):
        return round(240 - 14 * max(-5, min(gain, 17)), 1)

    parts = ['<svg xmlns="http://www.w3.org/2000/svg" viewBox="-60 -24 640 390" width="640" font-family="sans-serif">']
    parts += ['<rect x="-60" y="-24" width="640" height="390" fill="white"/>']
    parts += ['<text y="-6">Acceptance length with the default noise, against none</text>']
    parts += ['<text x="220" y="354" text-anchor="middle">epochs</text>']
    for gain in range(-4, 17, 4):
        parts += [f'<path d="M0 {y(gain)}H440" stroke="{"#ddd" if gain else "#555"}"/>']
        parts += [f'<text x="-6" y="{y(gain) + 4}" text-anchor="end">{gain:+}%</text>']
    parts += [f'<text x="{x(epochs)}" y="334" text-anchor="middle">{epochs}</text>' for epochs in (1, 6, 20)]
    colours = ["#0072b2", "#56b4e9", "#d55e00", "#e69f00"]
    for number, ((name, points), colour) in enumerate(zip(curves.items(), colours, strict=False)):
        points = [(x(epochs) + 5 * number - 7, *shares) for epochs, *shares in sorted(points)]  # side by side
        line = " ".join(f"{place},{y(gain)}" for place, gain, _, _ in points)
        parts += [f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>']
        for place, gain, low, high in points:
            parts += [f'<path d="M{place} {y(low)}V{y(high)}" stroke="{colour}"/>']
            parts += [f'<circle cx="{place}" cy="{y(gain)}" r="3" fill="{colour}"/>']
        parts += [f'<text x="456" y="{30 + 20 * number}" fill="{colour}">{name}</text>']
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", default=STAGES, metavar="STAGE")
    parser.add_argument("--work", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--llama-cpp", type=lambda path: Path(path).absolute())
    parser.add_argument("--target", choices=PILOT_LAYERS)
    parser.add_argument(
        "--gsm8k", default=GSM8K, help=f"a Hub id, or its training split's absolute path (default: {GSM8K})"
    )
    options = parser.parse_args()
    if set(options.stages) - set(STAGES) or ("serve" in options.stages and not options.llama_cpp):
        parser.error(f"the stages are {', '.join(STAGES)}, and serve needs --llama-cpp")

    torch.set_num_threads(1)
    curves = {}
    for target in [options.target] if options.target else PILOT_LAYERS:
        (options.work / target).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(options.work / target):  # the sweeps' stores are named from there
            for stage in (bed, sweeps, layers, serve, tables):
                if stage.__name__ in options.stages:
                    stage(target, options)
            for store, sweep in {"exact": "noise", "0.6 bits": "noise-coded"}.items():
                if "tables" in options.stages and Path(sweep).exists():
                    curves[f"{target}, {store}"] = noise_gains(sweep)
    if curves:
        (options.work / "noise.svg").write_text(chart(curves))


if __name__ == "__main__":
    main()
