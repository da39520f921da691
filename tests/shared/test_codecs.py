import re

import pytest
import torch

from dflash_shared import open_store
from dflash_shared.store.codecs import new_codec, stored_row
from helpers import ROOT, SMALL_DRAFTER, extract, read_lines, train

# The least error that a scalar quantiser can have on a Gaussian (Max, 1960), in dB.
BEST = {"int2/1": 9.3, "int4/1": 20.2, "int8/1": 43.8}


def decibels(decoded, exact):
    return 10 * torch.log10(exact.square().sum() / (decoded - exact).square().sum()).item()


def states(width, seed):
    """Heavy tails, and channels whose sizes and means differ by orders of magnitude."""
    torch.manual_seed(seed)
    mean, std = 5 * torch.randn(2, width), torch.randn(2, width).mul(1.5).exp()
    noise = torch.distributions.StudentT(5).sample((400, 2, width)) / (5 / 3) ** 0.5
    return (mean + std * noise).bfloat16().float(), mean, std


@pytest.mark.parametrize("codec_id", BEST)
@pytest.mark.parametrize("width", [576, 5120, 331, 2 * 3 * 5 * 7])
def test_the_error_is_that_of_the_best_quantiser_at_any_width(codec_id, width):
    exact, mean, std = states(width, seed=width)
    codec = new_codec(codec_id, mean, std)
    stored = codec.encode(exact)
    assert (stored.shape, stored.dtype) == ((400, 2, stored_row(codec_id, width)[0]), torch.uint8)
    assert decibels(codec.decode(stored) - mean, exact - mean) == pytest.approx(BEST[codec_id], abs=1)


def test_the_levels_are_the_published_ones():
    levels = new_codec("int2/1", torch.zeros(1, 8), torch.ones(1, 8)).tables["levels"]
    assert levels.tolist() == pytest.approx([-1.510, -0.4528, 0.4528, 1.510], abs=1e-3)


@pytest.mark.parametrize("codec_id", BEST)
def test_huge_tokens_still_channels_and_zeros_stay_finite_and_harm_no_other_token(codec_id):
    exact, mean, std = states(576, seed=0)
    std[:, :3] = 0
    codec = new_codec(codec_id, mean.bfloat16().float(), std)
    odd = exact.clone()
    odd[0, :, 7], odd[1], odd[2] = 1e7, 0, mean
    decoded = codec.decode(codec.encode(odd))
    assert decoded.isfinite().all()
    assert decoded[0, :, 7].tolist() == pytest.approx([1e7] * 2, rel=0.2)
    assert torch.equal(decoded[3:], codec.decode(codec.encode(exact))[3:])


@pytest.mark.parametrize("codec_id", BEST)
def test_a_store_is_coded_for_training_and_exact_for_validation(store, store_flags, codec_id, tmp_path):
    extract("run", store=tmp_path / "s", codec=codec_id[:4], **store_flags)
    coded = open_store(tmp_path / "s")
    got, exact = (torch.cat([each.hidden for each in one.documents("train")]) for one in (coded, store))
    assert BEST[codec_id] - 2 < decibels(got, exact) < BEST[codec_id] + 8
    for one, other in zip(coded.documents("val"), store.documents("val"), strict=True):
        assert torch.equal(one.hidden, other.hidden)
    torch.testing.assert_close(
        coded.read("train", 3, [4, 0]).hidden, coded.read("train", 3, [0, 2, 4]).hidden[:, [2, 0]]
    )

    code = re.search(r"## Reading with Zarr alone.*?```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.S)[
        1
    ]
    scope = {}
    exec(code, scope)
    for document in coded.documents():
        hidden = scope["read_document"](coded.path, document.split, document.index)[2]
        torch.testing.assert_close(torch.from_numpy(hidden), document.hidden)


def test_training_sees_the_decoded_states(store, tmp_path):
    extract("convert", store.path, tmp_path / "int8", codec="int8")
    losses = []
    for name, path, flags in (
        ("a", store.path, {}),
        ("b", tmp_path / "int8", {}),
        ("c", store.path, {"control": True}),
    ):
        train("run", store=path, out=tmp_path / name, steps=8, log_every=1, lr=1e-2, **SMALL_DRAFTER, **flags)
        losses.append(torch.tensor([line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")]))
    exact, coded, control = losses
    assert 0 < (coded - exact).norm() < 0.1 * (control - exact).norm()
