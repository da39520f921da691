"""What the target's config says of a row: how long it may be, and which tokens stand for other inputs."""

import pytest

from support.helpers import extract, write_rows


def counting_row(length):
    return {"input_ids": [20 + n % 200 for n in range(length)], "loss_mask": [0] * 4 + [1] * (length - 4)}


@pytest.mark.parametrize(
    ("asked", "blamed"), [(300, "--max-length 300"), (900, "the target's limit, max_position_embeddings 512")]
)
def test_a_cut_is_blamed_on_the_limit_that_made_it(target, asked, blamed, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [counting_row(600)])
    assert extract.json("preview", model=target, data=data, max_length=asked)["remarks"] == {f"cut at {blamed}": 1}
