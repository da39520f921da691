"""The codec of `--bits`, apart from any store. The reference is a Gaussian's rate-distortion bound."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from dflash_extract.calibrate.fitting import fit_principal, leading_components, share_bytes
from dflash_extract.calibrate.sample import measure_states
from dflash_shared.store.principal import BAND_DENSITIES, most_components, token_bytes

LAYERS, WIDTH = 5, 96
CHANNELS = LAYERS * WIDTH
VARIANCES = torch.arange(1, CHANNELS + 1.0) ** -1.3
VARIANCES *= CHANNELS / VARIANCES.sum()


def gaussian_states(tokens, seed=0):
    """Channels of very different sizes and means, whose standardised covariance has `VARIANCES` as its spectrum."""
    torch.manual_seed(seed)
    directions = torch.linalg.qr(torch.randn(CHANNELS, CHANNELS)).Q
    standardised = (torch.randn(tokens, CHANNELS) * VARIANCES.sqrt()) @ directions.T
    std = torch.randn(CHANNELS).mul(0.7).exp()
    mean = 3 * std * torch.randn(CHANNELS)
    return (mean + std * standardised).view(tokens, LAYERS, WIDTH).bfloat16().float()


def fitted(states, bits):
    statistics = measure_states(states.split(100), with_covariance=True)
    return fit_principal(statistics, token_bytes(bits, LAYERS, WIDTH), torch.device("cpu"))


def decibels(codec, exact):
    error = (codec.decode(codec.encode(exact)) - exact) / codec.tables["scale"]
    signal = (exact - codec.tables["mean"]) / codec.tables["scale"]
    return float(10 * torch.log10(signal.square().sum() / error.square().sum()))


def bound(states, bits):
    """What no code can beat, by reverse water-filling, if it keeps as few components as ours."""
    variances = torch.linalg.eigvalsh(states.flatten(1).T.double().corrcoef()).flip(0).numpy()
    kept, dropped = np.split(variances, [most_components(LAYERS, WIDTH)])
    for level in np.geomspace(1e-7, 10, 4000):
        if np.log2(np.maximum(kept / level, 1)).sum() / 2 <= bits * CHANNELS:
            return 10 * np.log10(variances.sum() / (np.minimum(kept, level).sum() + dropped.sum()))


@pytest.mark.parametrize("bits", [0.25, 0.6, 1])
def test_a_token_has_the_bits_asked_for_and_comes_near_the_bound_on_unseen_tokens(bits):
    states = gaussian_states(10_000)
    codec = fitted(states[:8000], bits)
    [row] = codec.encode(states[8000:])
    assert (row.dtype, row.shape) == (torch.uint8, (2000, round(bits * CHANNELS / 8)))
    # Codebooks of so few values lose about 1 dB, and the gains of so short a row take a fifth of it.
    assert 0 < bound(states, bits) - decibels(codec, states[8000:]) < 2.3


class Tf32(TorchDispatchMode):
    """Cuts the inputs of float32 matmuls to 10 bits of mantissa wherever a GPU would be allowed to."""

    def __init__(self):
        super().__init__()
        self.flops = {False: 0, True: 0}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_matmul = operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_)
        is_allowed = torch.backends.cuda.matmul.allow_tf32
        if is_matmul and args[-1].dtype == torch.float32:
            self.flops[is_allowed] += flop_registry[torch.ops.aten.mm](*args[-2:])
            if is_allowed:
                args = (*args[:-2], *((each.view(torch.int32) & -(1 << 13)).view(torch.float32) for each in args[-2:]))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("bits", "with_the_basis"), [(0.6, 1), (2, 2)])
def test_tf32_takes_the_large_matmuls_and_costs_no_precision(bits, with_the_basis):
    states = gaussian_states(3000)
    with Tf32() as fitting:
        codec = fitted(states, bits)
    with Tf32() as encoding:
        [row] = codec.encode(states)
    assert fitting.flops[True] == pytest.approx(2 * len(states) * CHANNELS**2, rel=0.02)
    components = int(codec.tables["joint_basis"].flatten(0, 1).any(0).sum())
    assert encoding.flops[True] == with_the_basis * 2 * len(states) * CHANNELS * components
    assert not torch.backends.cuda.matmul.allow_tf32

    def error(codec, row):
        return ((codec.decode([row]) - states) / codec.tables["scale"]).norm().item()

    exact = fitted(states, bits)
    assert error(codec, row) == pytest.approx(error(exact, *exact.encode(states)), rel=0.005)


@pytest.mark.parametrize("bits", [1.3, 2])
def test_the_remainders_bits_bring_most_of_the_6_decibels_each_that_they_can(bits):
    sample, unseen = gaussian_states(6000).split(5000)
    codec = fitted(sample, bits)
    assert codec.encode(unseen)[0].shape[1] == round(bits * CHANNELS / 8)
    gain = decibels(codec, unseen) - decibels(fitted(sample, 0.6), unseen)
    assert 0.65 < gain / (6.02 * (bits - 0.6)) < 1


@pytest.mark.slow
def test_more_bits_always_keep_more_and_two_bits_keep_most_of_unlike_states():
    states = gaussian_states(5000)
    statistics = measure_states(states.split(100), with_covariance=True)
    sizes = [token_bytes(bits, LAYERS, WIDTH) for bits in (0.25, 0.5, 1, 1.25, 1.6, 2)]
    codecs = [fit_principal(statistics, size, torch.device("cpu")) for size in sizes]
    kept = [decibels(codec, states[:500]) for codec in codecs]
    assert kept == sorted(kept)
    unlike = statistics.mean + statistics.std * torch.randn(500, LAYERS, WIDTH)
    assert decibels(codecs[2], unlike) < 2.5 < 7 < decibels(codecs[-1], unlike)


def test_the_streamed_covariance_is_that_of_the_usual_tokens_even_beside_a_huge_mean():
    torch.manual_seed(0)
    documents = [torch.randn(length, 2, 6) + 1000 for length in (5, 40, 9, 17)]
    for document in documents:
        document[0] *= 50
    documents[1][7] *= 50
    usual = torch.cat([document[document[:, 0, 0] < 2000] for document in documents]).flatten(1)
    covariance = measure_states(documents, with_covariance=True).covariance
    torch.testing.assert_close(covariance, usual.T.double().cov(correction=0).float(), atol=1e-5, rtol=0)


def test_the_leading_components_hold_nearly_the_variance_of_the_exact_ones():
    covariance = gaussian_states(3000).flatten(1).T.corrcoef()
    variances, directions = leading_components(covariance, 100)
    exact = torch.linalg.eigvalsh(covariance).flip(0)[:100]
    torch.testing.assert_close(directions.T @ directions, torch.eye(100), atol=1e-4, rtol=0)
    torch.testing.assert_close((directions.T @ covariance @ directions).diag(), variances, atol=1e-3, rtol=1e-3)
    assert 0.995 < variances.sum() / exact.sum() <= 1


@pytest.mark.parametrize("seed", range(8))
def test_the_shared_bytes_fit_a_token_and_keep_nearly_as_much_as_the_best_sharing(seed):
    rng = np.random.default_rng(seed)
    variances = np.sort(rng.lognormal(sigma=rng.uniform(0, 2), size=rng.integers(4, 40)))[::-1]
    size = int(rng.integers(3, 9))
    errors = [0.0, 0.008, 0.036, 0.1, 0.215, 0.32]

    def kept(band_bytes):
        shares = np.repeat(1 - np.array(errors), np.multiply(band_bytes, BAND_DENSITIES))
        if sum(band_bytes) + 2 * np.count_nonzero(band_bytes) > size or len(shares) > len(variances):
            return -1
        return shares @ variances[: len(shares)]

    best = max(kept(each) for each in itertools.product(range(size - 1), repeat=6) if sum(each) < size)
    assert 0.93 * best <= kept(share_bytes(variances, errors, size)) <= best


def test_a_huge_first_token_in_a_direction_of_its_own_is_kept():
    states = gaussian_states(4000)
    states[::100, :, 5] = 3e4
    codec = fitted(states, 0.6)
    assert decibels(codec, states[::100]) > 12


def test_odd_tokens_stay_finite_and_harm_no_other():
    states = gaussian_states(2000)
    states[:, :, 3] = 2.0  # a channel that never moves
    codec = fitted(states, 1)
    odd = states[:50].clone()
    odd[0, :, 7] = 1e7
    odd[1] = 0
    odd[2] = codec.tables["mean"]
    decoded = codec.decode(codec.encode(odd))
    assert decoded.isfinite().all()
    assert torch.equal(decoded[3:], codec.decode(codec.encode(states[:50]))[3:])


@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_a_sample_of_fewer_tokens_than_components_is_itself_kept(tokens):
    states = gaussian_states(tokens)
    codec = fitted(states, 1)
    decoded = codec.decode(codec.encode(states))
    assert (decoded - states)[-1].norm() <= 0.1 * states[-1].norm()
