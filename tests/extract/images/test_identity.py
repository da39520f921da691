"""Equal tokens with other pictures are other documents, and a finished store has hashes but no pixels."""

import hashlib
import random
import shutil

import numpy as np
import pytest

from dflash_extract.engines.batching import shared_length
from dflash_extract.images import keys
from dflash_shared import open_store
from dflash_train.serving.bench import _workloads
from dflash_train.settings import BenchSettings
from support.helpers import SMALL_DRAFTER, extract, snapshot, train, write_rows
from support.pictures import Reference, assert_own_states, encoded, picture, row

PICTURES = [picture(seed, (48, 32)) for seed in range(40)]
A, B, C = PICTURES[:3]
EXACT = {"codec": "bf16", "layers": "0,1,3", "val_fraction": 0}


@pytest.fixture
def model(vision_target):
    return vision_target("qwen3_vl")


@pytest.fixture
def extracted(model, tmp_path):
    def run(name, rows, **flags):
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        return extract.json("run", **{"model": model, "data": data, "store": tmp_path / name} | EXACT | flags)

    return run


def test_keys_give_back_their_images_and_no_prefix_ends_between_two_that_differ():
    rng = random.Random(0)
    for _ in range(200):
        ids, images = [5] * rng.randrange(3), []
        for _ in range(rng.randint(1, 4)):
            tokens = [9, 9, *rng.choice([[], [7, 9], [9, 7, 7, 9, 9]])]
            images.append((len(ids), len(ids) + len(tokens), rng.choice([0, 2**60 - 1, rng.getrandbits(60)])))
            ids += tokens + [5] * rng.randrange(3)
        ids = np.array(ids, np.int32)
        tokens = keys.keyed(ids, images)
        assert list(keys.images_in(tokens)) == images and np.array_equal(keys.plain(tokens, 9), ids)
        *same, (begin, end, value) = images
        other = keys.keyed(ids, [*same, (begin, end, value ^ (1 << rng.randrange(60)))])
        assert shared_length(tokens, other) == begin


def test_a_prefix_is_shared_through_the_same_picture_and_only_up_to_another(extracted):
    def shared(name, one, other):
        facts = extracted(
            name, [row(["A long enough opening.", one, "1?"], "1"), row(["A long enough opening.", other, "2?"], "2")]
        )
        return facts["tokens"] - facts["stored_tokens"]

    before = len("Tuser\nA long enough opening.V")  # T and V are one special token each
    assert (shared("other", A, B), shared("same", A, A)) == (before, before + 24 + 1)


def test_rows_that_differ_only_in_their_picture_are_no_duplicates(extracted, tmp_path):
    rows = [row([each, "What?"], "Art.") for each in PICTURES]
    assert extracted("a", rows[:1])["id"] != extracted("b", rows[1:2])["id"]
    assert extracted("a2", rows[:2], store=tmp_path / "a", append=True)["documents"] == 2

    # Each is a conversation of its own, and its copy goes with it.
    facts = extracted("all", rows + rows, val_fraction=0.25)
    assert facts["splits"]["val"]["documents"] == 20
    part = open_store(tmp_path / "all").parts[0]
    trained, held = (set(part.images(split)["hash"].tolist()) for split in ("train", "val"))
    assert not trained & held and len(set(part.answers("train")["hash"])) == 30
    assert trained | held == {int(hashlib.sha256(encoded(each)).hexdigest()[:15], 16) for each in PICTURES}


def test_no_length_cuts_through_an_image_or_supervises_one(vision_target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [row("Hi", "Ho", ["See", A, B], "Yes", ["And", C], "No")])
    flags = {"model": vision_target("idefics3"), "data": data}
    pieces = extract.json("preview", **flags)["shown"][0]["pieces"]
    images = [piece for piece in pieces if piece["text"].startswith("[image of")]
    assert len(images) == 3 and not any(piece["supervised"] for piece in images)
    full, size = [token for piece in pieces for token in piece["ids"]], images[0]["ids"].count(8)
    counts = set()
    for length in [*range(25, len(full), 7), len(full) - 1]:
        ids = [
            token
            for piece in extract.json("preview", max_length=length, **flags)["shown"][0]["pieces"]
            for token in piece["ids"]
        ]
        assert ids == full[: len(ids)] and len(ids) <= length
        counts.add(ids.count(8) / size)
    assert counts == {0, 2, 3}


def test_a_finished_store_has_no_pixels_and_is_repaired_from_the_data(model, extracted, tmp_path):
    for name, each in zip("ab", (A, B), strict=True):
        each.save(tmp_path / f"{name}.png")
    rows, store = [{"prompt": "What?", "completion": "Art.", "image": f"{name}.png"} for name in "ab"], tmp_path / "s"

    def has_pixels():
        return any(encoded(A) in file.read_bytes() for file in store.rglob("*") if file.is_file())

    extracted("s", rows, plan_only=True)
    assert has_pixels()
    C.save(tmp_path / "a.png")  # what was tokenised counts
    extracted("s", rows)
    assert not has_pixels() and not (store / "pending_images").exists()
    assert_own_states(store, Reference(model), [row([each, "What?"], "Art.") for each in (A, B)])
    assert "1 documents are not recomputed" in extract.notes("verify", store, model=model)

    before = snapshot(store)
    (store / "train/hidden/1/c/0/0").unlink()
    flags = {"model": model, "data": tmp_path / "s.jsonl", "store": store} | EXACT
    assert "no longer has all the images" in extract.refusal("run", **flags)
    A.save(tmp_path / "a.png")
    extract("run", **flags)
    assert snapshot(store) == before


def test_a_damaged_pending_image_is_copied_again(model, extracted, tmp_path):
    rows = [row([A, "What?"], "Art.")]
    extracted("s", rows, plan_only=True)
    [file] = (tmp_path / "s/pending_images").iterdir()
    file.write_bytes(encoded(B))
    assert "damaged; repeat" in extract.refusal(
        "run", model=model, data=tmp_path / "s.jsonl", store=tmp_path / "s", **EXACT
    )
    extracted("s", rows)
    assert_own_states(tmp_path / "s", Reference(model), rows)


def test_verify_finds_the_states_of_another_picture_and_data_that_has_moved(model, extracted, tmp_path, monkeypatch):
    (tmp_path / "pictures").mkdir()
    A.save(tmp_path / "pictures/a.png")
    rows = [{"prompt": "What?", "completion": "Art.", "image": "a.png"}]
    extracted("good", rows, image_root=tmp_path / "pictures")
    with monkeypatch.context() as faulty:
        faulty.setattr("dflash_extract.engines.batching.decode", lambda _: B)
        extracted("bad", [*rows, row("Text?", "Yes.")], image_root=tmp_path / "pictures")
    assert "not what the target gives" in extract.problems(tmp_path / "bad", model=model)[0]["cause"]

    assert extract.json("remove", tmp_path / "bad", data=tmp_path / "good.jsonl", yes=True)["documents"] == 1
    shutil.move(tmp_path / "good.jsonl", tmp_path / "moved.jsonl")
    assert extract.json("verify", tmp_path / "good", model=model)["documents_recomputed"] == 0
    assert (
        extract.json("verify", tmp_path / "good", model=model, data=tmp_path / "moved.jsonl")["documents_recomputed"]
        == 1
    )


def test_edits_keep_each_documents_images(model, extracted, tmp_path):
    rows = [row([each, "What?", C], "Art.") for each in PICTURES[:4]] + [row("Text?", "Yes.")]
    extracted("s", rows)
    extracted("t", rows[:1], processor_kwargs='{"size": {"shortest_edge": 64, "longest_edge": 400}}')
    extract("remove", tmp_path / "s", data=write_rows(tmp_path / "gone.jsonl", rows[1:2]), yes=True)
    assert extract.json("info", tmp_path / "s")["images"] == 6
    assert_own_states(tmp_path / "s", Reference(model), rows[:1] + rows[2:])

    extract("convert", tmp_path / "s", tmp_path / "copy", codec="int8", add_store=tmp_path / "t")
    assert extract.json("verify", tmp_path / "copy", model=model)["documents_recomputed"] == 5
    assert extract.json("remove", tmp_path / "copy", data=tmp_path / "t.jsonl", yes=True)["documents"] == 2
    assert "placeholder token without its input" in extract.refusal(
        "run", model=model, data=tmp_path / "s", store=tmp_path / "again"
    )


def test_bench_sends_no_prompt_whose_pixels_it_lacks(extracted, tmp_path):
    rows = [row([each, "What?"], "Art.") for each in PICTURES[:5]] + [row(f"Text {n}?", "Yes.") for n in range(2)]
    extracted("s", rows, val_fraction=1)
    settings = BenchSettings(store=tmp_path / "s", engine="vllm", concurrency=[1], prompts=2)
    _, documents = _workloads(open_store(tmp_path / "s"), settings, may_use_train=False)
    assert [each.index for each in documents] == [5, 6]


@pytest.mark.slow
def test_a_drafter_is_trained_evaluated_and_exported(extracted, tmp_path):
    extracted("s", [row([each, "What?"], "A work of art.") for each in PICTURES], val_fraction=0.2, codec="int4")
    train("run", store=tmp_path / "s", out=tmp_path / "run", steps=60, lr=0.01, loss="ce", **SMALL_DRAFTER)
    train("export", tmp_path / "run", out=tmp_path / "drafter")
    facts = train.json("eval", tmp_path / "drafter", store=tmp_path / "s")
    assert facts["documents"] == 8 and facts["acceptance_length"] > 2
