"""Changes a store as a stranger could: with every checksum made to match again."""

import json
import random
import shutil
import tarfile

import numpy as np
import xxhash
import zarr

from dflash_shared import DFlashError, open_store
from support.helpers import ROOT, extract

NUMBERS = [-1, 0, 1, 2, 3, 7, 63, 64, 65, 263, 264, 1000, 2**15, 2**20, 2**22, 2**30, 2**31, 2**40, 2**62 - 1]
ODD = [*NUMBERS, 2**63, 10**400, 0.5, 1e300, float("nan"), float("inf"), None, True, False, "", "x", "\ud800"]
ODD += ["\x1b[2J", "../outside", "bf16/1", "int2/1", "principal/1", "joint/1", "uint8", "float64", "int64"]
ODD += [[], {}, [[]], [0], [-1], ["x"], [2**40, 2**40], {"x": 1}, {"x": "x"}, {"x": {}}]
ODD += ["DEEP100", "DEEP250", "DEEP600", "DEEP100000"]  # `encoded` nests as many lists
KEYS = ["../outside", "target/../../outside", "target/..", "target//x", "", "target/\0", "x", "bits", "text_config"]


def originals(folder):
    """Return a small store of each released format and codec, and one of today's format."""
    stores = []
    for name, inner in {"1": "store", "2": "store", "bits/2": "store", "joint/2": "joint"}.items():
        with tarfile.open(ROOT / f"tests/formats/{name}.tar.xz") as archive:
            archive.extractall(folder / name, filter="data")
        stores.append(folder / name / inner)
    extract("convert", stores[1], folder / "3")
    for plan in folder.rglob("appended/1/commits/plan.json"):  # or no change to a codec's tables would get far
        edit_record(plan, lambda body: body.pop("tables", None))
    return [*stores, folder / "3", folder / "3"]


def encoded(value, **options):
    text = json.dumps(value, **options)
    for depth in (100, 250, 600, 100000):
        text = text.replace(f'"DEEP{depth}"', "[" * depth + "]" * depth)
    return text.encode()


def edit_record(file, change):
    body = json.loads(file.read_bytes())["body"]
    change(body)
    text = encoded(body, separators=(",", ":"), sort_keys=True)
    file.write_bytes(b'{"xxh3":"%s","body":%s}' % (xxhash.xxh3_64_hexdigest(text).encode(), text))


def restamp(part):
    def change(body):
        for key in body.get("files", ()):
            content = (part / key).read_bytes() if (part / key).is_file() else b""
            body["files"][key] = [len(content), xxhash.xxh3_64_hexdigest(content)]

    for file in (part / "commits").iterdir():
        edit_record(file, change)


def edit_json(part, key, change):
    node = json.loads((part / key).read_bytes())
    change(node["attributes"]["dflash"] if key == "zarr.json" else node)
    (part / key).write_bytes(encoded(node))
    restamp(part)


def edit_array(part, name, change):
    """`change` alters the values in place, or returns others of any shape."""
    with zarr.config.set({"array.write_empty_chunks": True}):
        array = zarr.open_array(part / name, mode="r+")
        values = array[:]
        if (other := change(values)) is not None:
            values = other
            options = {"chunks": [max(1, size) for size in values.shape], "compressors": array.compressors}
            array = zarr.create_array(part / name, shape=values.shape, dtype=values.dtype, overwrite=True, **options)
        array[:] = values
    restamp(part)


def forge(original, copy, seed):
    """Copy a store with one random change, and describe that."""
    rng = random.Random(seed)
    shutil.copytree(original, copy)
    part = rng.choice([copy, copy, *copy.glob("appended/1")])
    nodes = sorted(file.relative_to(part) for file in part.glob("[cstv]*/**/zarr.json"))
    arrays = [str(node.parent) for node in nodes if b'"shape"' in (part / node).read_bytes()]
    done = []

    def change_json(value):
        while True:
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            done.append(key)
            if not (isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8):
                break
            value = value[key]
        chance = rng.random()
        if chance < 0.1:
            del value[key]
        elif chance < 0.2 and isinstance(value, dict):
            value[new := rng.choice(KEYS)] = rng.choice([value[key], rng.choice(ODD)])
            done.append((new, value[new]))
        else:
            value[key] = rng.choice(NUMBERS if type(value[key]) is int and chance < 0.7 else ODD)
            done.append(value[key])

    def change_values(values):
        if not values.size or rng.random() < 0.25:
            shape = [rng.choice([size, size, 0, 1, size + 1, 2 * size]) for size in values.shape]
            shape = rng.choice([shape, shape, [*shape, 2], shape[:1]])
            done.append(shape)
            return np.resize(values, shape).astype(rng.choice([values.dtype] * 4 + ["float32", "int64"]))
        place = rng.choice([..., *[tuple(map(rng.randrange, values.shape))] * 3])
        with np.errstate(all="ignore"):
            values[place] = np.array(rng.choice(NUMBERS + [np.nan] * (values.dtype.kind == "f"))).astype(values.dtype)
        done.append((place, values[place].flat[0]))
        return None

    kind = rng.choice(["manifest", "manifest", "manifest", "record", "node", "values", "index"])
    if kind == "manifest":
        edit_json(part, name := "zarr.json", change_json)
    elif kind == "record":
        edit_record(name := rng.choice(sorted((part / "commits").iterdir())), change_json)
    elif kind == "node":
        edit_json(part, name := f"{rng.choice(arrays)}/zarr.json", change_json)
    else:
        indexes = [array for array in arrays if array.endswith(("documents", "answers", "keys", "tokens", "mask"))]
        edit_array(part, name := rng.choice(indexes if kind == "index" else arrays), change_values)
    return f"seed {seed}: {part.name} {name} {done!a:.200}"


def read_everything(path):
    store = open_store(path)
    for document in store.documents():
        assert document.hidden.shape == (len(document.tokens), len(store.layers), store.manifest.target.width)
    store.conversations("all"), store.copies(), store.token_counts(), store.mean_and_std(store.layers)


def survives(work):
    """Return whether it succeeded. The only other outcome allowed is a `DFlashError` of one sentence."""
    try:
        work()
    except DFlashError as error:
        assert ". " not in str(error) and "\n" not in str(error), error
        return False
    return True
