"""Shard files against those that zarr-python writes for the same description, as earlier releases did."""

import numpy as np
import pytest
import zarr

from dflash_extract.write.arrays import shard_file, skeleton
from dflash_shared.store.layout import split_arrays


@pytest.mark.parametrize("shard_rows", [64 * 7, 8192])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.9, 1])
def test_a_shard_file_has_the_bytes_that_zarr_writes(shard_rows, share, store, tmp_path):
    coded_split = store.manifest.splits["train"].model_copy(update={"codec": "int4/1"})
    splits = store.manifest.splits | {"train": coded_split}
    manifest = store.manifest.model_copy(update={"shard_rows": shard_rows, "splits": splits})
    for key, content in skeleton(manifest):
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(content)
    count = max(1, int(share * shard_rows))
    generator = np.random.default_rng(0)
    for name, (columns, dtype) in split_arrays(manifest, "train").items():
        rows = generator.integers(0, 200, (count, *columns)).astype(dtype)
        rows[: count // 2] = 0  # a chunk of zeros is written like any other
        array = zarr.open_array(tmp_path / "train" / name).with_config({"write_empty_chunks": True})
        array[shard_rows : shard_rows + count] = rows
        key, content = shard_file(manifest, "train", name, 1, rows)
        assert content == (tmp_path / key).read_bytes(), name
