"""The temporary file of tokens has no name, so its errors give that of its folder."""

import resource
from contextlib import closing

import pytest

from dflash_extract.plan.spool import Spool
from dflash_shared.errors import AccessError


@pytest.mark.parametrize("size", [100, 100_000], ids=["buffered", "written at once"])
def test_a_write_that_fails_names_the_folder(tmp_path, size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(AccessError, match=f"{tmp_path.name} .File too large"), closing(Spool(tmp_path)) as spool:
            spool.write(bytes(size))
            spool.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_folder_that_cannot_hold_the_file_is_named(tmp_path):
    with pytest.raises(AccessError, match=r"cannot write the tokens to a temporary file in \S+lost "):
        Spool(tmp_path / "lost")
