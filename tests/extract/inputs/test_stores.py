"""A store as `--data`."""

import json
import shutil

import pytest
import transformers

from dflash_shared import open_store
from support.edits import read_back
from support.helpers import branching_rows, chat, extract, make_target, read_lines, token_rows, write_rows


@pytest.fixture(scope="module")
def original(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("as-data")
    chats = [chat(f"Question {number}", "Yes", "Sure?", "Yes") for number in range(10)]
    for number, (name, rows) in enumerate({"ids": branching_rows(30), "chats": chats}.items()):
        data = f"{name}={write_rows(folder / 'gone.jsonl', rows)}"
        flags = {"model": target, "data": data, "store": folder / "store", "val_fraction": 0.3, "codec": "bf16"}
        extract("run", *["--append"] * number, **flags)
    (folder / "gone.jsonl").unlink()
    return folder / "store"


def listed(path):
    return [(each.split, each.source, each.tokens.tolist(), each.loss_mask.tolist()) for each in open_store(path)]


def test_a_tuned_target_gets_the_same_tokens_masks_sources_and_split(original, tmp_path):
    tuned = make_target(tmp_path / "tuned", seed=1)
    notes = extract.notes("run", model=tuned, data=original, store=tmp_path / "s", layers="0,3")
    assert listed(tmp_path / "s") == listed(original) and "warning" not in notes.replace("warning: no engine", "")
    new, old = open_store(tmp_path / "s"), open_store(original)
    assert new.conversations("all").ids.tolist() == old.conversations("all").ids.tolist()
    assert extract.json("verify", tmp_path / "s", model=tuned)["ok"]
    assert "has all its shards" in extract.notes("run", model=tuned, data=original, store=tmp_path / "s", layers="0,3")
    assert extract.json("preview", model=tuned, data=original)["sources"] == extract.json("info", original)["sources"]


def test_a_file_s_documents_follow_the_store_s_into_their_split(original, target, tmp_path):
    continued = [chat(f"Question {number}", "Yes", "Sure?", "Yes", "Why?", "Because") for number in range(10)]
    data = write_rows(tmp_path / "more.jsonl", continued)
    extract("run", "--data", data, model=target, data=original, store=tmp_path / "s", val_fraction=0.5)
    documents = listed(tmp_path / "s")
    assert [each for each in documents if each[1] != "more"] == listed(original)
    chats, more = ([each for each in documents if each[1] == name] for name in ("chats", "more"))
    assert all(a[0] == b[0] and a[2] == b[2][: len(a[2])] for a, b in zip(chats, more, strict=True))


def test_a_name_and_a_fraction_of_1_replace_the_store_s(original, target, tmp_path):
    extract("run", model=target, data=f"old={original}", store=tmp_path / "s", val_fraction=1)
    assert {each[:2] for each in read_back(tmp_path / "s")} == {("val", "old")}


@pytest.mark.slow
def test_long_documents_are_not_cut_at_the_default_length(tmp_path):
    model = make_target(tmp_path / "model", max_position_embeddings=10_000)
    data = write_rows(tmp_path / "long.jsonl", [{"input_ids": [5, 6] * 4500, "loss_mask": [0, 1] * 4500}])
    extract("run", model=model, data=data, store=tmp_path / "a", max_length=9500, top_k=0, layers=0)
    assert extract.json("run", model=model, data=tmp_path / "a", store=tmp_path / "b", dry_run=True)["tokens"] == 9000


def test_another_vocabulary_is_refused_and_added_tokens_are_not(original, target, tmp_path):
    other = shutil.copytree(target, tmp_path / "other")
    file = json.loads((other / "tokenizer.json").read_text())
    vocabulary = file["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(file))
    assert "another vocabulary" in extract.refusal("run", model=other, data=original, store=tmp_path / "s")
    assert "another vocabulary" in extract.refusal("preview", model=other, data=original)
    assert not (tmp_path / "s").exists()

    larger = make_target(tmp_path / "larger", vocab_size=272)
    tokenizer = transformers.AutoTokenizer.from_pretrained(larger)
    tokenizer.add_tokens(["<|new|>"])
    tokenizer.save_pretrained(larger)
    assert extract.json("preview", model=larger, data=original)["documents"] == 40


def test_without_a_tokenizer_the_sizes_of_the_vocabularies_must_agree(tmp_path):
    bare = make_target(tmp_path / "bare", tokenizer=False)
    extract("run", model=bare, data=write_rows(tmp_path / "d.jsonl", token_rows(4)), store=tmp_path / "s")
    larger = make_target(tmp_path / "larger", vocab_size=272)
    assert "another vocabulary" in extract.refusal("preview", model=larger, data=tmp_path / "s")


def test_a_tuned_target_can_answer_a_store_s_prompts_again(original, target, tmp_path):
    extract("generate", model=target, data=original, out=tmp_path / "a.jsonl", max_new_tokens=2, limit=5, device="cpu")
    for answer, (_, source, tokens, mask) in zip(read_lines(tmp_path / "a.jsonl"), listed(original), strict=False):
        prompt = answer["input_ids"][: answer["loss_mask"].index(1)]
        assert (answer["source"], prompt) == (source, tokens[: mask.index(True)])


def test_the_new_store_is_as_private_as_the_old(original, target, usual_umask, tmp_path):
    private = shutil.copytree(original, tmp_path / "private")
    private.chmod(0o700)
    extract("run", model=target, data=private, store=tmp_path / "s")
    assert not (tmp_path / "s").stat().st_mode & 0o077
