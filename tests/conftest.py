import gc
import os
import tarfile

import pytest
import torch

from dflash_shared import open_store
from support.helpers import ROOT, SMALL_DRAFTER, chat, extract, make_target, token_rows, train, write_rows

# The tensors are tiny, so threads only contend. Their number also changes rounding, so child processes get the same.
torch.set_num_threads(1)
os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def pytest_collection_finish():
    # Collecting the tests has imported torch and transformers. Every full garbage collection would walk their objects.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def target(shared):
    return make_target(shared / "target")


@pytest.fixture(scope="session")
def data(shared):
    return write_rows(shared / "data.jsonl", token_rows(40))


@pytest.fixture(scope="session")
def store_flags(target, data):
    shape = {"layers": "0,2,4", "shard_tokens": 200, "val_fraction": 0.2, "top_k": 8}
    return {"model": target, "data": data, "codec": "bf16"} | shape


@pytest.fixture(scope="session")
def store(shared, store_flags):
    """Random documents, in several shards."""
    extract("run", store=shared / "store", final_hidden=True, **store_flags)
    return open_store(shared / "store")


@pytest.fixture(scope="session")
def run(shared, store):
    train("run", store=store.path, out=shared / "run", steps=4, **SMALL_DRAFTER)
    return shared / "run"


@pytest.fixture(scope="session")
def own_answers(shared, target):
    """A store of the target's own greedy answers, which a drafter can learn."""
    prompts = write_rows(shared / "prompts.jsonl", [chat(f"{n * 7919 % 1000} + {n}?") for n in range(96)])
    extract("generate", model=target, data=prompts, out=shared / "answers.jsonl", max_new_tokens=40, device="cpu")
    extract("run", model=target, data=shared / "answers.jsonl", store=shared / "own", val_fraction=0.125)
    return open_store(shared / "own")


@pytest.fixture(scope="session")
def learned(shared, own_answers):
    """A run whose drafts are often accepted."""
    train("run", store=own_answers.path, out=shared / "learned", steps=150, lr=1e-2, loss="ce", **SMALL_DRAFTER)
    return shared / "learned"


@pytest.fixture(scope="session")
def joint_store(tmp_path_factory):
    """The joint codec is no longer fitted, so this is a store that a release wrote."""
    folder = tmp_path_factory.mktemp("joint")
    with tarfile.open(ROOT / "tests/formats/joint/2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return open_store(folder / "joint")


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022
