"""The temporary file of tokens has no name, so its errors give that of its folder."""

from contextlib import closing

import pytest

from dflash_extract.plan.corpus import Spool
from dflash_shared.errors import AccessError
from support.full_disk import files_limited_to


@pytest.mark.parametrize("size", [100, 100_000], ids=["buffered", "written at once"])
def test_a_write_that_fails_names_the_folder(tmp_path, size):
    refusal = pytest.raises(AccessError, match=f"{tmp_path.name} .File too large")
    with files_limited_to(10), refusal, closing(Spool(tmp_path)) as spool:
        spool.append(bytes(5 * size))


def test_a_folder_that_cannot_hold_the_file_is_named(tmp_path):
    with pytest.raises(AccessError, match=r"cannot write the tokens to a temporary file in \S+lost "):
        Spool(tmp_path / "lost")
