"""What the target's config says of a record: how long it may be, and which tokens stand for other inputs."""

import pytest

from support.helpers import chat, extract, make_target, read_lines, token_rows, write_rows


def counting_row(length):
    return {"input_ids": [20 + n % 200 for n in range(length)], "loss_mask": [0] * 4 + [1] * (length - 4)}


@pytest.mark.parametrize(("asked", "length"), [(300, 300), (900, 512)])
def test_a_cut_names_the_lower_limit(target, asked, length, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [counting_row(600)])
    remark = f"cut at {length} tokens, by --max-length or the target's max_position_embeddings"
    assert extract.json("preview", model=target, data=data, max_length=asked)["remarks"] == {remark: 1}


@pytest.mark.parametrize(
    "keys",
    [{"image_token_id": 3}, {"video_token_index": 3}, {"audio_config": {"audio_token_id": 3}}],
    ids=["image", "video", "in a sub-config"],
)
def test_records_with_a_placeholder_are_neither_stored_nor_answered(keys, tmp_path):
    model = make_target(tmp_path / "m", image_start_token_id=20, **keys)
    pictured = [{"input_ids": [20, 3, 3, 21, 22], "loss_mask": [0, 0, 0, 1, 1]}, chat("See <|spare|>.", "A cat.")]
    flags = {"model": model, "data": write_rows(tmp_path / "d.jsonl", [*pictured, counting_row(9)])}
    assert "placeholder token without its input (3 is the" in extract.refusal("run", store=tmp_path / "s", **flags)
    notes = extract.notes("generate", out=tmp_path / "o.jsonl", max_new_tokens=1, max_unusable=1, **flags)
    assert "2 of 3 records left out: an image, video or audio placeholder" in notes
    assert len(read_lines(tmp_path / "o.jsonl")) == 1


def test_verify_finds_a_placeholder_outside_its_sample_in_a_store_that_was_made_unchecked(tmp_path, monkeypatch):
    model = make_target(tmp_path / "m", image_token_id=3)
    rows = token_rows(9)
    rows[5]["input_ids"][1] = 3
    with monkeypatch.context() as unchecked:
        unchecked.setattr("dflash_extract.tokenise.encoder.placeholder_tokens", lambda _: {})
        extract("run", model=model, data=write_rows(tmp_path / "d.jsonl", rows), store=tmp_path / "s")
    (problem,) = extract.problems(tmp_path / "s", model=model, sample=1)
    assert "placeholder" in problem["cause"] and "image_token_id 3" in problem["cause"]
