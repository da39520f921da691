import torch

from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_shared import open_store
from support.helpers import extract


def test_running_out_of_memory_halves_the_batch_and_retries(store, store_flags, tmp_path, monkeypatch):
    forward = TransformersRunner.forward
    room = 70  # tokens
    refused = []

    def small_device(self, documents, *rest):
        if sum(map(len, documents)) > room:
            refused.append(len(documents))
            raise torch.OutOfMemoryError
        return forward(self, documents, *rest)

    monkeypatch.setattr(TransformersRunner, "forward", small_device)
    extract("run", store=tmp_path / "s", **store_flags)
    assert 1 <= len(refused) <= 2  # the smaller size is kept
    for got, expected in zip(open_store(tmp_path / "s").documents(), store.documents(), strict=True):
        torch.testing.assert_close(got.hidden, expected.hidden, rtol=2**-7, atol=1e-5)

    room = 10
    (tmp_path / "s/commits/val-000000.json").unlink()
    assert "alone runs the device out of memory" in extract.refusal("run", store=tmp_path / "s", **store_flags)
    assert "ran out of memory" in extract.refusal("run", store=tmp_path / "new", **store_flags)
