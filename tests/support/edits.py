"""Checks of an edited store that do not go through the code that edits it, and a way to kill an edit."""

import os
from collections import Counter
from unittest import mock

import numpy as np
import torch
import zarr
from numcodecs import Blosc

from dflash_shared import open_store
from dflash_shared.storage.location import Location


def read_back(path):
    """All that training takes from each document. The teacher counts only where it predicts a supervised token."""
    found = []
    for document in open_store(path):
        predicts = document.loss_mask[1:].nonzero()[:, 0]
        teacher = [document.teacher_ids, document.teacher_logprobs, document.final_hidden]
        tensors = [document.loss_mask, document.hidden, *(each[predicts] for each in teacher if each is not None)]
        content = b"".join(each.contiguous().view(torch.uint8).numpy().tobytes() for each in tensors)
        found.append((document.split, document.source, tuple(document.tokens.tolist()), content))
    return found


def plain_bytes(folder):
    """Yield each file's content, and that of each chunk in it that Blosc has compressed, wherever that begins."""
    for file in filter(os.path.isfile, sorted(folder.rglob("*"))):
        content = file.read_bytes()
        yield content
        at = -1
        while (at := content.find(b"\x02\x01", at + 1)) >= 0:  # the header's versions, which sizes follow
            size, _, length = np.frombuffer(content[at + 4 : at + 16].ljust(12, b"\0"), "<u4").tolist()
            if 16 <= length <= min(len(content) - at, size + 16) and size < 1 << 28:
                try:
                    yield Blosc().decode(content[at : at + length])
                except RuntimeError:
                    continue


def found_in_files(folder, needles):
    """Return those of the byte strings that are in any file of the folder, listed or not."""
    haystack = b"".join(plain_bytes(folder))
    return [needle for needle in needles if needle in haystack]


def require_nothing_but_its_documents(path):
    """Read the raw arrays with zarr-python. Every row belongs to a document, and every teacher row is needed by one."""
    store = open_store(path)
    counts = Counter(token for document in store for token in document.tokens.tolist())
    assert store.token_counts().tolist() == [counts[token] for token in range(store.manifest.target.vocab_size)]
    for part in store.parts:
        root = zarr.open(str(part.location), mode="r")
        for split in ("train", "val"):
            documents, answers = root[f"{split}/documents"][:], root[f"{split}/answers"][:]
            is_used, is_taught = np.zeros((2, root[f"{split}/tokens"].shape[0]), bool)
            for number, document in enumerate(documents):
                rows = _rows(documents, number, document[1])
                is_used[rows] = True
                for _, begin, end, _ in answers[answers[:, 0] == number]:
                    is_taught[rows[max(begin - 1, 0) : end - 1]] = True
            for name, array in root[split].members(max_depth=None):
                if isinstance(array, zarr.Array) and array.metadata.dimension_names[0] == "token":
                    is_needed = is_taught if name.startswith(("teacher", "final")) else is_used
                    assert not array[:][~is_needed].any(), name


def _rows(documents, number, count):
    start, shared, parent = documents[number, [0, 7, 8]]
    own = start + np.arange(count - shared)
    return np.concatenate([_rows(documents, parent, shared), own]) if shared else own


class Killed(BaseException):
    pass


def stopped_at(operation):
    """Patch storage so that this write or deletion, and any after it, does not happen. Also return the calls."""
    done = []

    def guarded(real):
        def call(*arguments, **options):
            done.append(None)
            if len(done) > operation:
                raise Killed
            return real(*arguments, **options)

        return call

    changes = {name: guarded(getattr(Location, name)) for name in ("write", "compare_and_swap", "delete")}
    return mock.patch.multiple(Location, **changes), done
