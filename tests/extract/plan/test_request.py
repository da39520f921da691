import pytest

from dflash_extract.plan.request import anchor_layers


@pytest.mark.parametrize(
    ("depth", "layers"), [(64, [1, 16, 31, 46, 61]), (36, [1, 9, 17, 25, 33]), (6, [1, 2, 3]), (2, [0])]
)
def test_default_layers_are_the_published_ones(depth, layers):
    assert anchor_layers(None, depth) == layers
