"""Fitting a new codec's tables. They go into the store, so no reader has to reproduce them."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from dflash_extract.calibrate.gaussian import channel_scale, codebook, hartley, lloyd_max, random_signs
from dflash_extract.calibrate.principal_fit import fit_principal
from dflash_extract.calibrate.sample import Sample, StateSource
from dflash_extract.calibrate.statistics import Statistics, measure_states
from dflash_shared.devices import is_out_of_memory
from dflash_shared.storage.location import Location
from dflash_shared.store import codecs, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

Result = TypeVar("Result")

_CPU = torch.device("cpu")
_JOINT_SAMPLE_TOKENS = 32768  # 38 for each of the joint codec's components at width 5,120
_CHECKED_ONE_IN = 8
_LEAST_GAIN_DB = 0.5  # that is worth more tables, which take 460 MB for a 27B target
_JOINT_LEVELS = 16  # each joint component gets 4 bits
_MIN_SINGULAR_SHARE = 1e-3  # of the largest singular value; a direction below it is dropped


def measure_for_codec(manifest: Manifest, sample: Sample, source: StateSource) -> Statistics:
    """Measure the sample's states, as the manifest's codec needs."""
    codec_id = manifest.splits["train"].codec
    kept_share = _JOINT_SAMPLE_TOKENS / sample.is_measured.sum() if codec_id == codecs.JOINT else 0
    return measure_states(sample.measured(source), kept_share, with_covariance=codec_id == codecs.PRINCIPAL)


def stored_tables(codec: codecs.Codec) -> dict[str, Tensor]:
    """Return a codec's tables by the names of their arrays."""
    return {f"codec/{name}": table for name, table in codec.tables.items()}


def appended_tables(
    manifest: Manifest, sample: Sample, source: StateSource, previous: Part, part: Location, device: torch.device
) -> dict[str, Tensor]:
    """Fit principal components to an appended part, or return no tables if those before it do about as well.

    Text of another kind lies outside the earlier components. The two are compared on documents that neither has seen.
    """
    split = manifest.splits["train"]
    if split.codec not in (codecs.PRINCIPAL, codecs.JOINT) or not split.documents or len(sample.documents) < 2:
        return {}

    def fitted_to(some: Sample) -> codecs.Codec:
        return fit_to_statistics(manifest, measure_for_codec(manifest, some, source), device)

    if records.committed(part) and part.read(records.CODEC_GROUP):  # a repair must not choose anew
        return stored_tables(fitted_to(sample))
    checked, others = sample.split(_CHECKED_ONE_IN)
    earlier = previous.codec("train", manifest.layers)
    earlier_error, own_error = _median_errors([earlier, fitted_to(others)], checked.measured(source))
    gain = 20 * float((earlier_error / own_error).log10())
    if not gain > _LEAST_GAIN_DB:
        return {}
    note(f"{part} gets codec tables of its own, which decode its data {gain:.1f} dB better")
    return stored_tables(fitted_to(sample))


def _median_errors(candidates: Sequence[codecs.Codec], pieces: Iterable[Tensor]) -> Tensor:
    """Return each codec's error on the median token, in channels that are standardised as the last does."""
    errors = []
    for piece in pieces:
        states = piece[1:].float()
        scale = candidates[-1].tables["scale"].to(states.device)
        decoded = torch.stack([codec.decode(codec.encode(states)) for codec in candidates])
        errors.append(((decoded - states) / scale).flatten(2).norm(dim=2).cpu())
    return torch.cat(errors, dim=1).median(1).values


def fit_to_statistics(manifest: Manifest, statistics: Statistics, device: torch.device = _CPU) -> codecs.Codec:
    codec_id = manifest.splits["train"].codec
    if codec_id == codecs.PRINCIPAL:
        return _on_gpu_if_room(partial(fit_principal, statistics, manifest.principal_bytes), device)
    if codec_id == codecs.JOINT:  # a store that `convert` took layers from has kept its number of components
        return _fit_joint(statistics.mean, statistics.std, statistics.sample, manifest.joint_components, device)
    return fit_codec(codec_id, statistics.mean, statistics.std)


def fit_codec(
    codec_id: str, mean: Tensor, std: Tensor, sample: Tensor | None = None, device: torch.device = _CPU
) -> codecs.Codec:
    """Fit a codec of `--codec`.

    mean, std: [layers, width]. sample: [tokens, layers, width], which only the joint codec needs.

    These and the tables are on the CPU. The joint codec's components would take minutes there, and so are found on
    `device`.
    """
    if codec_id == codecs.EXACT:
        return codecs.Exact()
    if codec_id == codecs.JOINT:
        assert sample is not None
        return _fit_joint(mean, std, sample, codecs.joint_components(codec_id, *mean.shape), device)
    bits = 8 // int(codecs.VALUES_PER_BYTE[codec_id])
    return codecs.Rotated(_quantiser_tables(mean, std, lloyd_max(2**bits)))


def _on_gpu_if_room(work: Callable[[torch.device], Result], device: torch.device) -> Result:
    if device.type != "cuda":
        device = _CPU
    try:
        return work(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    note("the device has no room to fit the codec; fitting it on the CPU, which is slower")
    return work(_CPU)


def _fit_joint(mean: Tensor, std: Tensor, sample: Tensor, count: int, device: torch.device) -> codecs.Codec:
    """Fit one quantiser for what the layers have in common, and one for what each layer has left."""
    tables = _quantiser_tables(mean, std, codebook(int(codecs.VALUES_PER_BYTE[codecs.JOINT])))
    standardised = (sample - mean).div_(tables["scale"]).flatten(1)  # [tokens, layers * width]
    basis, spread = _principal_components(standardised, count, device)
    # The components are quantised like a single layer whose mean is zero.
    common = _quantiser_tables(torch.zeros_like(spread)[None], spread[None], lloyd_max(_JOINT_LEVELS))
    common["basis"] = basis.unflatten(0, mean.shape).bfloat16()
    return codecs.Joint(tables | {f"joint_{name}": table for name, table in common.items()})


def _quantiser_tables(mean: Tensor, std: Tensor, levels: Tensor) -> dict[str, Tensor]:
    """The tables that a `Quantiser` standardises, rotates and rounds with."""
    width = mean.shape[1]
    # A state is rotated as a matrix, from both sides. The squarer that matrix is, the less work it takes.
    rows = max(divisor for divisor in range(1, math.isqrt(width) + 1) if width % divisor == 0)
    return {
        "mean": mean,
        "scale": channel_scale(std) * random_signs(width),
        "levels": levels,
        "left": hartley(rows),
        "right": hartley(width // rows),
    }


def _principal_components(rows: Tensor, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Find the directions `[columns, count]` and the spread along each. Too few rows leave the last ones zero."""
    basis = torch.zeros(rows.shape[1], count)
    spread = torch.ones(count)
    if not len(rows):
        return basis, spread
    rank = min(count + count // 4, *rows.shape)  # a randomised method is more accurate with some to spare
    singular, directions = _on_gpu_if_room(partial(_leading_directions, rows, rank), device)
    found = min(count, int((singular > _MIN_SINGULAR_SHARE * singular[0]).sum()))
    basis[:, :found] = directions[:, :found]
    spread[:found] = singular[:found] / math.sqrt(len(rows))
    return basis, spread


def _leading_directions(rows: Tensor, rank: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Find singular values `[rank]` and their directions `[columns, rank]` by a randomised SVD with a fixed seed."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        _, singular, directions = torch.svd_lowrank(rows.to(device), q=rank, niter=4)
    return singular.cpu(), directions.cpu()
