"""What fewer bits cost. docs/results.md reports it.

    python tests/bench/bits.py --work FOLDER STAGE ...

FOLDER holds the test bed, which bed.py makes.

error       each coding's bytes and its decibels on the test store, fitted to both sources or to maths alone
stores      the coded copies of the training store that docs/studies/bits.toml reads
gain        the share of the gain kept, from that sweep's folder, FOLDER/bits-study
scale       calculated for a 27B target: the fit's time and memory on an H100, decoding's FLOPs, and the job's size
pilot       as error, for the store FOLDER/exact of any target, on its validation documents

Decibels are signal over error, with each channel standardised. A document's first token is so large that it would
decide the sum, so it is scored apart. The gain kept is (variant - control) / (exact - control), with each drafter
evaluated on exact states, and paired by seed and document.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch._subclasses import FakeTensorMode

sys.path.insert(0, str(Path(__file__).parent.parent))

from bench.roofline import FLOAT32_RATE, TF32_RATE
from dflash_extract.calibrate import fitting, sample
from dflash_extract.calibrate.coding import Coding
from dflash_extract.calibrate.sample import sample_documents
from dflash_extract.write.arrays import data_bytes
from dflash_shared import open_store
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, principal
from dflash_train.evaluation.scores import contributions, estimate
from dflash_train.report.gather import gather
from dflash_train.training.estimate import Trace
from support.helpers import extract

CODECS = ("int8", "int4", "int2")
BITS = (2, 1.5, 1, 0.6, 0.25)
SOURCES = ("maths", "code")
MATHS_DOCUMENTS, MATHS_TOKENS = 1024, 199_216  # in the training store

# The recipe's job.
LAYERS, WIDTH = 5, 5120
TOKENS, SUPERVISED_SHARE, TOP_K = 2_000_000_000, 0.6, 32
DOCUMENT_TOKENS, LONGEST_DOCUMENT = 1800, 16_384
ROW_TOKENS, ROW_FLOPS = 8192, 128e12
SOLVER_SHARE = 0.1  # of the rate of float32 products, at which QR and eigh are assumed to run


def sample_of_maths(split, covariance_channels):
    """Sample as usual, but from the first source's documents, which come first in the test bed."""
    maths = split.model_copy(update={"documents": MATHS_DOCUMENTS, "tokens": MATHS_TOKENS, "stored_tokens": None})
    return sample_documents(maths, covariance_channels)


def error(options):
    train = open_store(options.work / "train")
    documents = list(open_store(options.work / "test").documents()[::10])
    samples = {"both": sample_documents, "maths": sample_of_maths}
    return {f"fitted to {name}": errors(train, draw, documents, BITS) for name, draw in samples.items()}


def pilot(options):
    store = open_store(options.work / "exact")
    return errors(store, sample_documents, list(store.documents("val")), bits=(1, 0.6))


def errors(train, draw, documents, bits):
    """Fit each codec to a sample of the store `train`, and measure its error on other documents."""
    layers, width = len(train.layers), train.manifest.target.width
    mean, std = train.mean_and_std(train.layers)
    with mock.patch.object(sample, "sample_documents", lambda split, _: draw(split, layers * width)):
        drawn = sample.sample_of(train.parts[0], train.parts[0].manifest)
    states = drawn.measured(partial(sample.stored_in, train.parts[0], train.layers, torch.device("cpu")))
    measured = sample.measure_states(states, with_covariance=True)

    result = {}
    for name, coding in codings(layers, width, bits).items():
        if coding.principal_bytes:
            codec = fitting.fit_principal(measured, coding.principal_bytes, torch.device("cpu"))
        else:
            codec = fitting.fit_codec(coding.codec_id, measured.mean, measured.std)
        size = sum(array.nbytes for array in codec.encode(mean[None]))
        result[name] = {"bytes": size, "bits": round(8 * size / layers / width, 2)}
        result[name] |= decibels(codec, documents, mean, std)
    return result


def codings(layers, width, bits=BITS):
    by_codec = {name: Coding.for_new_store(name, None, layers, width) for name in CODECS}
    return by_codec | {f"--bits {each}": Coding.for_new_store(None, each, layers, width) for each in bits}


def decibels(codec, documents, mean, std):
    """Of standardised channels, about their means. First tokens are so large that they are counted apart."""
    energies = defaultdict(lambda: torch.zeros(2))
    for document in documents:
        exact = document.hidden
        difference = codec.decode(codec.encode(exact)) - exact
        by_token = torch.stack([exact - mean, difference]).div(std).square().sum((2, 3))  # [signal or error, tokens]
        energies["first tokens"] += by_token[:, 0]
        energies[document.source] += by_token[:, 1:].sum(1)
    return {name: round(10 * math.log10(signal / lost), 1) for name, (signal, lost) in energies.items()}


def stores(options):
    exact = options.work / "train"
    folder = options.work / "bits"
    facts = {"int4": extract.json("convert", exact, folder / "int4", codec="int4")}
    for bits in (1, 0.6, 0.25):
        facts[bits] = extract.json("convert", exact, folder / str(bits), bits=bits)
    facts["0.6-maths"] = convert_with_tables_of_maths(exact, folder / "0.6-maths", bits=0.6)
    return {name: each["state_bytes_per_token"] for name, each in facts.items()}


def convert_with_tables_of_maths(exact, copy, **flags):
    """Fit the tables to the first source alone. One more setting gives the copy an id, and runs, of its own."""
    applied_to = Coding.applied_to

    def marked(coding, manifest):
        return applied_to(coding, manifest.model_copy(update={"settings": manifest.settings | {"fitted_to": "maths"}}))

    with (
        mock.patch.object(sample, "sample_documents", sample_of_maths),
        mock.patch.object(Coding, "applied_to", marked),
    ):
        return extract.json("convert", exact, copy, **flags)


def gain(options):
    runs = {variant.name: variant.runs for variant in gather(Location(options.work / "bits-study")).variants}
    result = {}
    for name in runs:
        result[name] = {"loss": gain_kept(runs, name, lambda score: (score.loss, sum(score.sampled)))}
        for source in (None, *SOURCES):
            result[name][source or "acceptance"] = gain_kept(runs, name, lambda s: (s.tokens, s.steps), source)
    return result


def gain_kept(runs, name, terms, source=None):
    """Return a variant's figure, and (variant - control) / (exact - control). Each has its 95% margin."""
    seeds = [run.seed for run in runs[name] if run.documents]

    def by_seed_and_document(variant):
        by_seed = {run.seed: run.documents for run in runs[variant] if run.documents}
        scores = [by_seed.get(seed, by_seed[0]) for seed in seeds]  # the control may have only the first seed
        chosen = [[terms(score) for score in each if source in (None, score.source_name)] for each in scores]
        return contributions(*np.moveaxis(np.array(chosen, float), -1, 0))

    own, exact, control = map(by_seed_and_document, (name, "exact", "control"))
    whole_gain = exact - control
    share = (own - control).mean() / whole_gain.mean()
    share_margin = estimate((own - control - share * whole_gain) / whole_gain.mean()).margin  # the delta method
    difference = estimate(own - exact)
    return (
        f"{own.mean():.3f}; {difference.value:+.3f} ± {difference.margin:.3f} from exact; "
        f"{share:.1%} ± {share_margin:.1%} kept; {len(seeds)} seeds"
    )


def scale(options):
    components = principal.most_components(LAYERS, WIDTH)
    decoding_flops = 2 * ROW_TOKENS * LAYERS * WIDTH * components
    return {
        "fit": traced_fit(components),
        "most components": components,
        "decoding's largest share of a row's FLOPs": decoding_flops / ROW_FLOPS,
        "job": {name: job_size(coding) for name, coding in codings(LAYERS, WIDTH).items()},
    }


def traced_fit(components):
    """The target's forward passes over the sample are not counted, nor is the target's own memory."""
    channels = LAYERS * WIDTH
    split = layout.SplitInfo(documents=1_100_000, tokens=TOKENS, supervised_tokens=0, shards=1, codec="")
    sample_tokens = len(sample_documents(split, channels)) * DOCUMENT_TOKENS
    with FakeTensorMode(allow_non_fake_inputs=True), Trace() as trace:
        states = torch.empty(2, LONGEST_DOCUMENT, channels, dtype=torch.bfloat16)  # with and without their repeats
        rows = states[0].double()
        covariance = sample._Covariance(rows)
        covariance.add(rows[: sample._ADDED_AT_ONCE].clone())
        del states, rows
        flops_before = trace.flops
        _, directions = fitting.leading_components(covariance.finish(), components)
        fitting._rotated_within_bands(directions, [0, components // 2, 0, 0, 0, 0])

    tried = math.ceil(components * (1 + fitting._SPARE_SHARE))
    qr_flops = 4 * channels * tried**2 - 4 / 3 * tried**3  # with Q formed
    solver_flops = fitting._ITERATIONS * qr_flops + 9 * tried**3
    covariance_seconds = 2 * sample_tokens * channels**2 / TF32_RATE
    solver_bytes = 4 * 3 * tried**2  # eigh's workspace
    return {
        "sample tokens": sample_tokens,
        "seconds": covariance_seconds + (trace.flops - flops_before + solver_flops / SOLVER_SHARE) / FLOAT32_RATE,
        "GB": (trace.peak_bytes + solver_bytes) / 1e9,
    }


def job_size(coding):
    index = np.zeros(1, layout.DOCUMENT)
    index["length"] = TOKENS
    index["supervised"] = TOKENS * SUPERVISED_SHARE
    manifest = layout.Manifest.model_construct(
        target=layout.TargetInfo.model_construct(width=WIDTH),
        layers=list(range(LAYERS)),
        top_k=TOP_K,
        final_hidden=False,
        splits={"train": layout.SplitInfo.model_construct()},
        settings={},
    )
    size = data_bytes(coding.applied_to(manifest), {"train": index})
    return {"bytes a token": round(size / TOKENS), "TB": round(size / 1e12, 2)}


STAGES = {stage.__name__: stage for stage in (error, stores, gain, scale, pilot)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=STAGES, metavar="STAGE")
    parser.add_argument("--work", type=Path, default=Path("bench"))
    options = parser.parse_args()
    for stage in options.stages:
        print(json.dumps({stage: STAGES[stage](options)}, indent=1, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
