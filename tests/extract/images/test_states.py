"""Stores and answers of conversations with images, against each target's own forward pass."""

import functools

import pytest
import torch

from dflash_shared.store.reader import open_store
from support.helpers import extract, read_lines, write_rows
from support.pictures import Reference, make_vision_target, picture, row

FAMILIES = ["qwen3_5", "qwen3_vl", "idefics3", "gemma3"]
A, B, C = picture(0, (48, 32)), picture(1, (48, 32)), picture(2, (24, 56))
LONG = "This opening is long enough to be shared. "
ROWS = [
    row([A, "What is it?"], "Shapes."),
    row([B, "What is it?"], "Shapes."),
    row([LONG, A, "And here?"], "One."),
    row([LONG, A, "And there?"], "Two."),
    row([LONG, B, "And here?"], "One."),
    row(LONG + "No picture.", "None."),
    row([A, C, "Compare", B], "They differ.", ["Now?", C], "Still."),
    row("Only text, of another tree altogether.", "Yes."),
    row("Only text, of another tree again.", "No."),
]
EXACT = {"codec": "bf16", "layers": "0,1,3", "val_fraction": 0}


@pytest.fixture(scope="module")
def vision_target(tmp_path_factory):
    return functools.cache(lambda family: make_vision_target(tmp_path_factory.mktemp(family), family))


def assert_own_states(store, reference, rows):
    store = open_store(store)
    assert len(store.index("train")) == len(rows)
    for document in store.documents():
        inputs = reference.inputs(rows[store.index("train")["line"][document.index] - 1]["messages"])
        states, logits = reference.states(inputs, store.layers)
        length = len(document.tokens)
        assert document.tokens.tolist() == inputs["input_ids"][0, :length].tolist()
        errors = (document.hidden - states[:length]).norm(dim=-1) / states[:length].norm(dim=-1)
        assert errors.max() < 0.004  # bfloat16's rounding, in every token and layer
        taught = document.loss_mask[1:]
        assert document.teacher_ids[:-1][taught, 0].tolist() == logits[: length - 1][taught].argmax(1).tolist()
        assert not document.loss_mask[document.tokens == reference.model.config.image_token_id].any()


@pytest.mark.parametrize("rows", ["packed", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_states_are_those_of_the_targets_own_forward_pass(family, rows, vision_target, tmp_path):
    model, store = vision_target(family), tmp_path / "store"
    flags = EXACT | {"batch_tokens": 400} | ({"no_pack": True} if rows == "padded" else {})
    facts = extract.json("run", model=model, data=write_rows(tmp_path / "data.jsonl", ROWS), store=store, **flags)
    assert facts["kernels"]["rows"] == ("padded" if family == "gemma3" else rows)
    assert facts["images"] == 9
    assert_own_states(store, Reference(model), ROWS)
    assert extract.json("verify", store, model=model) == {"ok": True, "problems": [], "documents_recomputed": len(ROWS)}


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_those_of_the_targets_own_generate(family, vision_target, tmp_path):
    model, out = vision_target(family), tmp_path / "elsewhere" / "answers.jsonl"
    prompts = [{"messages": each["messages"][:-1]} for each in ROWS]
    flags = {"model": model, "data": write_rows(tmp_path / "data.jsonl", prompts), "out": out, "max_new_tokens": 12}
    extract("generate", **flags)
    reference = Reference(model)
    for prompt, answer in zip(prompts, read_lines(out), strict=True):
        inputs = reference.inputs(prompt["messages"], prompt=True)
        with torch.no_grad():
            expected = reference.model.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=2)
        assert answer["input_ids"] == expected[0].tolist()
    written = out.read_bytes()
    extract("generate", **flags)
    assert out.read_bytes() == written
