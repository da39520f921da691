import pytest

from dflash_extract.engines.placement import share_out
from dflash_shared import DFlashError


def test_gpus_are_shared_out_without_overlap():
    assert share_out(3, 1, None) == [["cuda:0"], ["cuda:1"], ["cuda:2"]]
    assert share_out(5, 2, None) == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    assert share_out(8, 1, 1) == [["cuda:0"]]
    with pytest.raises(DFlashError, match="more than the 2 that are visible"):
        share_out(2, 1, 3)
