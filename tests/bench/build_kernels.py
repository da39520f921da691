"""Build every compiled part of both stages for a GPU, at the 27B recipe's shapes, with no GPU. Nothing is run.

    python tests/bench/build_kernels.py ARCH      # 90 for Hopper, 120 for the RTX PRO 6000

`make kernel-check` runs this for both. It fails if a kernel does not compile or needs too much shared memory.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench import trace_extraction, trace_step
from bench.cuda_lowering import GPUS, built_kernels, compiling_for_gpu
from dflash_train.settings import DRAFTER_CLASSES

TRAINING = [{"drafter": kind, "precision": each} for kind in DRAFTER_CLASSES for each in ("bfloat16", "float8")]
TRAINING += [{"drafter": "lilicorr", "convolutions": True, "loss": "tv", "ce_share": 0.1, "noise_scale": "relative"}]
ON_ONE_GPU = [{"precision": "float8", "loss": "ce", "train_vocab": 0}, {"teacher": "exact"}]  # with float32 weights


def check(name, trace, arch):
    """Print a line about one case, and return whether all its kernels fit."""
    graphs = []
    torch._dynamo.reset()

    def build(nodes, source):
        graphs.append(dict(built_kernels(source, arch)))

    trace(compiling=lambda _, fake_mode: compiling_for_gpu(arch, fake_mode, build))
    shared = [(size, kernel) for kernels in graphs for kernel, size in kernels.items()]
    too_large = [kernel for size, kernel in shared if size > GPUS[arch][-1]]
    line = {"arch": arch, "case": name, "graphs": len(graphs), "kernels": len(shared), "most_shared": max(shared)[0]}
    print(json.dumps(line | {"too_large": too_large}), flush=True)
    return not too_large


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", type=int, choices=GPUS)
    arch = parser.parse_args().arch
    cases = [(changes, partial(trace_step.trace, changes, gpus=8, ranks=[0])) for changes in TRAINING]
    cases += [
        (changes | {"gpus": 1}, partial(trace_step.trace, changes | {"rows_per_step": 1}, 1)) for changes in ON_ONE_GPU
    ]
    cases += [("bits", partial(trace_step.trace, {}, gpus=8, ranks=[0], bits=2))]
    cases += [("extraction", partial(trace_extraction.trace_shards, shard_count=1, each_shape_apart=False))]
    results = [check(name, trace, arch) for name, trace in cases]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
