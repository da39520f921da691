"""Stores and answers of conversations with images, against each target's own forward pass."""

import json

import peft
import pytest
import torch

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.vllm.runner import run_first_layer
from dflash_extract.settings import ModelSettings
from dflash_extract.write.shards import ShardMaker
from dflash_shared.store.reader import open_store
from support.helpers import extract, load_target, read_lines, write_rows
from support.pictures import Reference, assert_own_states, encoded, picture, row
from support.scripted_server import generate_through, reply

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


@pytest.mark.slow
def test_compiled_layers_and_several_workers_give_the_same_states(vision_target, tmp_path):
    model, data = vision_target("qwen3_vl"), write_rows(tmp_path / "data.jsonl", ROWS)
    extract("run", model=model, data=data, store=tmp_path / "compiled", compile=True, **EXACT)
    extract("run", model=model, data=data, store=tmp_path / "two", workers=2, shard_tokens=256, **EXACT)
    for name in ("compiled", "two"):
        assert_own_states(tmp_path / name, Reference(model), ROWS)


def test_a_batch_that_runs_out_of_memory_is_halved_and_a_single_document_is_named(vision_target, tmp_path, monkeypatch):
    model, data = vision_target("qwen3_5"), write_rows(tmp_path / "data.jsonl", ROWS)
    run_batch = ShardMaker._batch_arrays

    def limited(self, planned, batch, *arguments):
        if batch.images and sum(map(len, batch.offsets)) > limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run_batch(self, planned, batch, *arguments)

    monkeypatch.setattr(ShardMaker, "_batch_arrays", limited)
    limit = 100
    assert "line 7 alone runs the device out of memory" in extract.refusal(
        "run", model=model, data=data, store=tmp_path / "s", **EXACT
    )
    limit = 300
    assert "retrying with --batch-tokens" in extract.notes("run", model=model, data=data, store=tmp_path / "s", **EXACT)
    assert_own_states(tmp_path / "s", Reference(model), ROWS)


def test_processor_settings_are_used_recorded_and_inherited(vision_target, tmp_path):
    model, store, small = (
        vision_target("qwen3_vl"),
        tmp_path / "s",
        {"size": {"shortest_edge": 64, "longest_edge": 400}},
    )
    flags = {"model": model, "data": write_rows(tmp_path / "a.jsonl", ROWS[:2]), "store": store} | EXACT
    by_default = extract.json("run", dry_run=True, **flags)
    planned = extract.json("run", dry_run=True, processor_kwargs=json.dumps(small), **flags)
    assert (by_default["images"], by_default["image_tokens"], planned["image_tokens"]) == (2, 2 * 6 * 4, 2 * 3 * 2)
    assert "nonsense" in extract.refusal("run", processor_kwargs='{"nonsense": 1}', **flags)

    extract("run", processor_kwargs=json.dumps(small), **flags)
    assert "--processor-kwargs" in extract.refusal("run", **flags)
    extract("run", model=model, data=write_rows(tmp_path / "b.jsonl", ROWS[2:]), store=store, append=True)
    assert [part.manifest.settings["processor_kwargs"] for part in open_store(store).parts] == [small, small]
    assert_own_states(store, Reference(model, **small), ROWS)
    assert extract.json("verify", store, model=model)["documents_recomputed"] == len(ROWS)


def test_verify_finds_the_images_of_answers_that_were_generated_with_processor_settings(vision_target, tmp_path):
    model, answers, store = vision_target("qwen3_vl"), tmp_path / "answers.jsonl", tmp_path / "s"
    flags = {"model": model, "processor_kwargs": '{"size": {"shortest_edge": 64, "longest_edge": 400}}'}
    extract("generate", data=write_rows(tmp_path / "a.jsonl", ROWS[:2]), out=answers, max_new_tokens=3, **flags)
    extract("run", data=answers, store=store, **flags | EXACT)
    assert extract.json("verify", store, model=model)["documents_recomputed"] == 2


def test_images_can_be_appended_to_text(vision_target, tmp_path):
    model, store = vision_target("qwen3_5"), tmp_path / "s"
    extract("run", model=model, data=write_rows(tmp_path / "a.jsonl", ROWS[7:]), store=store, **EXACT)
    extract("run", model=model, data=write_rows(tmp_path / "b.jsonl", ROWS[:7]), store=store, append=True)
    assert_own_states(store, Reference(model), ROWS[7:] + ROWS[:7])


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_generated_answers_are_extracted_with_their_images(family, vision_target, tmp_path):
    model, out = vision_target(family), tmp_path / "elsewhere" / "answers.jsonl"
    A.save(tmp_path / "a.png")
    prompts = [{"prompt": "What?", "image": "a.png"}, {"turns": ["<image>What?", "And?"], "images": ["a.png"]}]
    flags = {"model": model, "data": write_rows(tmp_path / "data.jsonl", prompts), "out": out, "max_new_tokens": 6}
    extract("generate", **flags)
    extract("run", model=model, data=out, store=tmp_path / "s", **EXACT)

    reference, store = Reference(model), open_store(tmp_path / "s")
    pixels = reference.inputs(row([A, "What?"])["messages"], prompt=True)
    assert len(store.answers("train")) == 3
    for document in store.documents():
        inputs = pixels | {"input_ids": document.tokens[None], "attention_mask": None}
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == reference.model.config.image_token_id).long()
        states, logits = reference.states(inputs, store.layers)
        torch.testing.assert_close(document.hidden, states, rtol=0.01, atol=0.001)
        assert torch.equal(document.tokens[1:][document.loss_mask[1:]], logits[:-1][document.loss_mask[1:]].argmax(1))

    B.save(tmp_path / "a.png")
    assert "answers another prompt" in extract.refusal("generate", **flags)
    other_size = json.dumps(
        {"size": {"longest_edge": 16} if family == "idefics3" else {"shortest_edge": 64, "longest_edge": 400}}
    )
    for other in (other_size, '{"do_normalize": false}'):
        assert "--processor-kwargs" in extract.refusal("preview", model=model, data=out, processor_kwargs=other)


def test_an_image_in_a_later_turn_alone_is_seen(vision_target, tmp_path):
    model, out = vision_target("qwen3_5"), tmp_path / "answers.jsonl"
    A.save(tmp_path / "a.png")
    data = write_rows(tmp_path / "data.jsonl", [{"turns": ["Hello", "<image>What?"], "images": ["a.png"]}])
    extract("generate", model=model, data=data, out=out, max_new_tokens=6)
    *history, answer = read_lines(out)[0]["messages"]
    reference = Reference(model)
    inputs = reference.inputs(history, prompt=True)
    expected = reference.model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=2)
    assert 6 in expected and answer["prompt_token_ids"] + answer["token_ids"] == expected[0].tolist()


def test_an_adapter_for_the_text_model_alone_is_refused_with_that_cause(vision_target, tmp_path):
    text_model = load_target(vision_target("qwen3_5"))
    peft.get_peft_model(
        text_model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    ).save_pretrained(tmp_path / "lora")
    flags = {"model": tmp_path / "lora", "data": write_rows(tmp_path / "d.jsonl", ROWS[:1]), "store": tmp_path / "s"}
    assert "trained without its base's vision tower" in extract.refusal("run", **flags)


def test_a_server_gets_the_images_as_they_are_and_its_tokens_are_stored(vision_target, tmp_path):
    model, reference = vision_target("qwen3_vl"), Reference(vision_target("qwen3_vl"))
    A.save(tmp_path / "a.png")
    (tmp_path / "broken.png").write_bytes(encoded(A)[:100])

    def respond(request):
        ids = reference.inputs(request["messages"], prompt=True)["input_ids"][0].tolist()
        answer = [*reference.processor.tokenizer.encode("Shapes."), 2]
        return reply({"content": "Shapes."}, {"prompt_token_ids": ids}, token_ids=answer)

    rows = [{"prompt": "What is it?", "image": name} for name in ("a.png", "broken.png")]
    _, [request] = generate_through(
        tmp_path, rows, respond, model=model, max_unusable=1, processor_kwargs='{"do_resize": true}'
    )
    assert request["messages"] == ROWS[0]["messages"][:1] and request["mm_processor_kwargs"] == {"do_resize": True}
    extract(
        "run",
        model=model,
        processor_kwargs='{"do_resize": true}',
        data=tmp_path / "o.jsonl",
        store=tmp_path / "s",
        **EXACT,
    )
    assert_own_states(tmp_path / "s", reference, ROWS[:1])


def test_vllms_reference_layer_is_found_after_the_model_was_sized_without_its_tower(vision_target):
    pretrained = PretrainedTarget(ModelSettings(model=str(vision_target("qwen3_5"))), engine="vllm")
    text_bytes = pretrained.weight_bytes()
    pretrained.load_with_vision_tower()
    probe = torch.arange(20, 30)
    expected, _ = Reference(vision_target("qwen3_5")).states({"input_ids": probe[None]}, [0])
    torch.testing.assert_close(run_first_layer(pretrained, torch.device("cpu"), probe)[0], expected[:, 0])
    assert pretrained.weight_bytes() > text_bytes
