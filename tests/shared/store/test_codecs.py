import math
import re

import pytest
import torch

from dflash_extract.calibrate.fitting import fit_codec
from dflash_shared import open_store
from dflash_shared.store.codecs import VALUES_PER_BYTE
from dflash_shared.store.quantiser import packed_columns
from support.helpers import ROOT, SMALL_DRAFTER, extract, read_lines, train

# The least error that a scalar quantiser can have on a Gaussian (Max, 1960), in dB.
BEST = {"int2/1": 9.3, "int4/1": 20.2, "int8/1": 43.8}


def decibels(decoded, exact):
    return 10 * torch.log10(exact.square().sum() / (decoded - exact).square().sum()).item()


def states(width, seed):
    """Heavy tails, and channels whose sizes and means differ by orders of magnitude."""
    torch.manual_seed(seed)
    mean = 5 * torch.randn(2, width)
    std = torch.randn(2, width).mul(1.5).exp()
    noise = torch.distributions.StudentT(5).sample((400, 2, width)) / (5 / 3) ** 0.5
    return (mean + std * noise).bfloat16().float(), mean, std


@pytest.mark.parametrize("codec_id", BEST)
@pytest.mark.parametrize("width", [576, 5120, 331, 2 * 3 * 5 * 7])
def test_the_error_is_that_of_the_best_quantiser_at_any_width(codec_id, width):
    exact, mean, std = states(width, seed=width)
    codec = fit_codec(codec_id, mean, std)
    stored = codec.encode(exact)
    columns = packed_columns(width, VALUES_PER_BYTE[codec_id])
    assert [(layer.shape, layer.dtype) for layer in stored] == [((400, columns), torch.uint8)] * 2
    assert decibels(codec.decode(stored) - mean, exact - mean) == pytest.approx(BEST[codec_id], abs=1)


def test_the_levels_are_the_published_ones():
    levels = fit_codec("int2/1", torch.zeros(1, 8), torch.ones(1, 8)).tables["levels"]
    assert levels.tolist() == pytest.approx([-1.510, -0.4528, 0.4528, 1.510], abs=1e-3)


def test_the_joint_codec_encodes_unseen_states_and_survives_odd_ones(joint_store):
    codec = joint_store.parts[0].codec("train", joint_store.layers)
    exact = all_states(joint_store, "val")
    assert 7.6 < decibels(codec.decode(codec.encode(exact)), exact) < 17.6  # 1.6 bits allow a Gaussian 9.6 dB
    require_odd_tokens_to_be_harmless(codec, exact, codec.tables["mean"])


@pytest.mark.parametrize("width", [576, 2048, 2880, 4096, 5120])
def test_the_joint_codec_stays_within_its_bits(width):
    components = 8 * math.ceil(5 * width / 30 / 8)  # as many as releases fitted
    size = 5 * packed_columns(width, VALUES_PER_BYTE["joint/1"]) + packed_columns(components, 2)
    assert 1.7 < 8 * size / (5 * width) < 1.79


@pytest.mark.parametrize("codec_id", BEST)
def test_huge_tokens_still_channels_and_zeros_stay_finite_and_harm_no_other_token(codec_id):
    exact, mean, std = states(576, seed=0)
    std[:, :3] = 0
    codec = fit_codec(codec_id, mean.bfloat16().float(), std)
    require_odd_tokens_to_be_harmless(codec, exact, mean)


def require_odd_tokens_to_be_harmless(codec, exact, mean):
    odd = exact.clone()
    odd[0, :, 7] = 1e7
    odd[1] = 0
    odd[2] = mean
    decoded = codec.decode(codec.encode(odd))
    assert decoded.isfinite().all()
    assert decoded[0, :, 7].tolist() == pytest.approx([1e7] * len(mean), rel=0.3)
    assert torch.equal(decoded[3:], codec.decode(codec.encode(exact))[3:])


@pytest.fixture(scope="module")
def coded_stores(store_flags, joint_store, tmp_path_factory):
    """The same data as in `store`, extracted with each lossy codec. Only `joint_store` has other data."""
    stores = {"joint/1": joint_store}
    for codec_id in BEST:
        path = tmp_path_factory.mktemp("coded") / "store"
        extract("run", store=path, **store_flags | {"codec": codec_id.removesuffix("/1")})
        stores[codec_id] = open_store(path)
    extract("convert", stores["int8/1"].path, path.with_name("bits"), bits=2)
    stores["principal/1"] = open_store(path.with_name("bits"))
    return stores


def all_states(store, split):
    return torch.cat([document.hidden for document in store.documents(split)])


@pytest.mark.parametrize("codec_id", BEST)
def test_a_store_is_coded_for_training_and_exact_for_validation(store, coded_stores, codec_id):
    coded = coded_stores[codec_id]
    quality = decibels(all_states(coded, "train"), all_states(store, "train"))
    assert BEST[codec_id] - 2 < quality < BEST[codec_id] + 8
    assert torch.equal(all_states(coded, "val"), all_states(store, "val"))


@pytest.mark.parametrize("codec_id", [*BEST, "joint/1", "principal/1"])
def test_some_layers_decode_alone_and_in_any_order(coded_stores, codec_id):
    some = coded_stores[codec_id].read("train", 3, [4, 0]).hidden
    every = coded_stores[codec_id].read("train", 3, [0, 2, 4]).hidden
    torch.testing.assert_close(some, every[:, [2, 0]])


@pytest.mark.parametrize("codec_id", [*BEST, "joint/1", "principal/1"])
def test_the_reader_in_the_formats_page_decodes_what_ours_does(coded_stores, codec_id):
    page = (ROOT / "docs/format.md").read_text()
    code = re.search(r"## Reading with Zarr alone.*?```python\n(.*?)```", page, re.S)[1]
    scope = {}
    exec(code, scope)
    coded = coded_stores[codec_id]
    for split in ("train", "val"):
        last = coded.manifest.splits[split].documents - 1
        for index in (0, last // 2, last):  # in different shards, and at different places in a shard
            _tokens, _mask, hidden = scope["read_document"](coded.path, split, index)
            torch.testing.assert_close(torch.from_numpy(hidden), coded.read(split, index, coded.layers).hidden)


@pytest.mark.slow
def test_training_sees_the_decoded_states(store, tmp_path):
    def losses(name, path, **flags):
        train("run", store=path, out=tmp_path / name, steps=8, log_every=1, lr=1e-2, **SMALL_DRAFTER, **flags)
        return torch.tensor([line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")])

    # A copy, so that the codec is the only difference.
    extract("convert", store.path, tmp_path / "int8", codec="int8")
    exact = losses("exact", store.path)
    coded = losses("coded", tmp_path / "int8")
    control = losses("control", store.path, control=True)
    assert 0 < (coded - exact).norm() < 0.1 * (control - exact).norm()
