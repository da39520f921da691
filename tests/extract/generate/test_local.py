import collections
from datetime import date
from types import SimpleNamespace

import pytest
import torch
import transformers

from support.helpers import (
    FAMILIES,
    STOP,
    TEMPLATE,
    chat,
    extract,
    load_target,
    make_target,
    read_lines,
    token_rows,
    write_rows,
)
from support.templates import Masker


def split(row):
    start = row["loss_mask"].index(1)
    assert set(row["loss_mask"][start:]) == {1}
    return row["input_ids"][:start], row["input_ids"][start:]


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_answers_equal_greedy_decoding_of_each_prompt_alone(family, tmp_path):
    folder, rows = make_target(tmp_path / "model", family, tokenizer=False), token_rows(6)
    model, stops = load_target(folder), [STOP, *range(4, 260, 5)]
    # Many stop tokens end the rows at different times. The penalty is one that greedy decoding must ignore.
    transformers.GenerationConfig(eos_token_id=stops, repetition_penalty=3.0).save_pretrained(folder)
    out = tmp_path / "out.jsonl"
    extract(
        "generate", model=folder, data=write_rows(tmp_path / "d.jsonl", rows), out=out, max_new_tokens=12, device="cpu"
    )
    lengths = set()
    for row, answered in zip(rows, read_lines(out), strict=True):
        prompt, answer = split(answered)
        assert prompt == row["input_ids"][: row["loss_mask"].index(1)]
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, eos_token_id=stops)
        assert prompt + answer == expected[0].tolist()
        lengths.add(len(answer))
    assert len(lengths) > 1


def test_the_lm_head_is_one_matmul_for_the_batch_and_not_one_for_each_prompt(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", token_rows(6))
    with torch.profiler.profile(record_shapes=True) as profile:
        extract("generate", model=target, data=data, out=tmp_path / "o.jsonl", max_new_tokens=1, device="cpu")
    vocabulary = transformers.AutoConfig.from_pretrained(target).vocab_size
    matmuls = [event for event in profile.events() if event.name in ("aten::mm", "aten::bmm")]
    assert [event.name for event in matmuls if event.input_shapes[1][-1] == vocabulary] == ["aten::mm"]


def test_a_stored_closing_answer_is_replaced(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [chat("q", "a", "r", "old")])
    extract("generate", model=target, data=data, out=tmp_path / "o.jsonl", max_new_tokens=2)
    prompt, _ = split(read_lines(tmp_path / "o.jsonl")[0])
    assert transformers.AutoTokenizer.from_pretrained(target).decode(prompt) == (
        "<|turn|>user\nq<|end|>\n<|turn|>assistant\na<|end|>\n<|turn|>user\nr<|end|>\n<|turn|>assistant\n"
    )


def test_samples_follow_the_targets_distribution(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": [7, 8, 9], "loss_mask": [0, 0, 0]}] * 2000)
    extract("generate", model=target, data=data, out=tmp_path / "o.jsonl", max_new_tokens=1, temperature=0.2, top_k=4)
    counts = collections.Counter(row["input_ids"][-1] for row in read_lines(tmp_path / "o.jsonl"))
    top = load_target(target)(torch.tensor([[7, 8, 9]])).logits[0, -1].topk(4)
    assert set(counts) == set(top.indices.tolist())
    shares = [counts[token] / 2000 for token in top.indices.tolist()]
    assert shares == pytest.approx((top.values / 0.2).softmax(0).tolist(), abs=0.04)


@pytest.mark.parametrize("kept", [0.01, 0.3, 0.77])
def test_a_file_cut_anywhere_resumes_to_the_same_samples(target, data, kept, tmp_path):
    out = tmp_path / "o.jsonl"
    flags = {"model": target, "data": data, "out": out, "max_new_tokens": 6, "temperature": 0.8, "limit": 9}
    extract("generate", **flags)
    whole = out.read_bytes()
    out.write_bytes(whole[: int(len(whole) * kept)])
    extract("generate", batch_size=2, **flags)
    assert out.read_bytes() == whole


def test_a_rerun_that_differs_is_refused_and_changes_nothing(target, data, tmp_path):
    out, other = tmp_path / "o.jsonl", write_rows(tmp_path / "other.jsonl", token_rows(3, seed=1))
    flags = {"model": target, "data": data, "out": out, "max_new_tokens": 2, "limit": 3}
    extract("generate", **flags)
    before = out.read_bytes(), other.read_bytes()
    assert "--temperature 0.0 (now 1.0)" in extract.refusal("generate", **flags, temperature=1)
    assert "line 1 answers another prompt" in extract.refusal("generate", **flags | {"data": other})
    assert "other weights" in extract.refusal("generate", **flags | {"model": make_target(tmp_path / "m", seed=1)})
    assert "is a folder" in extract.refusal("generate", **flags | {"out": tmp_path})
    assert "give a --temperature" in extract.refusal("generate", **flags, top_p=0.9)
    assert "did not write" in extract.refusal("generate", **flags | {"out": other})
    assert "also part of --data" in extract.refusal("generate", **flags | {"data": out})
    assert (out.read_bytes(), other.read_bytes()) == before


def test_a_template_that_prints_the_date_resumes_on_another_day(target, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%d %b') }}" + TEMPLATE)
    flags = {"data": write_rows(tmp_path / "d.jsonl", [chat("a"), chat("b")]), "chat_template": tmp_path / "t.jinja"}
    for day in (1, 2):
        monkeypatch.setattr(
            "dflash_extract.checkpoint.pretrained.date", SimpleNamespace(today=lambda day=day: date(2026, 3, day))
        )
        extract("generate", model=target, out=tmp_path / "o.jsonl", max_new_tokens=1, limit=day, **flags)
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    assert [tokenizer.decode(row["input_ids"][:6]) for row in read_lines(tmp_path / "o.jsonl")] == ["01 Mar"] * 2


def test_running_out_of_memory_names_the_batch_size(target, data, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_extract.generate.local._answer_batch", lambda *_: torch.empty(2**55))
    assert "lower --batch-size" in extract.refusal("generate", model=target, data=data, out=tmp_path / "o.jsonl")


def test_tools_reach_the_models_tool_template_with_their_arguments_as_an_object(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(make_target(tmp_path / "m"))
    written = (
        "{% for call in m.tool_calls %}{{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}"
    )
    calls = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + written)
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": calls}
    tokenizer.save_pretrained(tmp_path / "m")
    row = chat("q", None, "r") | {"tools": [{"name": "add"}]}
    row["messages"][1]["tool_calls"] = [{"function": {"name": "add", "arguments": '{"a": 1}'}}]
    data = write_rows(tmp_path / "d.jsonl", [row])
    extract("generate", model=tmp_path / "m", data=data, out=tmp_path / "o.jsonl", max_new_tokens=1)
    assert 'add {"a": 1}' in tokenizer.decode(split(read_lines(tmp_path / "o.jsonl")[0])[0])


def test_each_of_the_users_turns_is_answered_after_the_answers_before_it(target, tmp_path):
    turns = ["One?", "Two?", "Three?"]
    data = write_rows(tmp_path / "d.jsonl", [{"turns": turns}, chat("Alone?"), {"turns": turns[1:]}])
    extract("generate", model=target, data=data, out=tmp_path / "o.jsonl", max_new_tokens=9, device="cpu")
    three, alone, two = read_lines(tmp_path / "o.jsonl")
    model = load_target(target)
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    assert "Alone?" in tokenizer.decode(split(alone)[0])

    for row, questions in ((three, turns), (two, turns[1:])):
        history = []
        answers = []
        for question, written in zip(questions, row["messages"][1::2], strict=True):
            history.append({"role": "user", "content": question})
            prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
            answer = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :].tolist()
            assert (written["prompt_token_ids"], written["token_ids"]) == (prompt["input_ids"][0].tolist(), answer)
            history.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
            answers += answer
        documents = Masker(target).encode(row).documents
        assert [token for document in documents for token in document.ids[document.mask]] == answers


def test_rows_with_turns_resume_to_the_same_samples_and_only_for_the_same_turns(target, tmp_path):
    rows = [{"turns": [f"{n}?", "And?"]} for n in range(5)]
    out = tmp_path / "o.jsonl"
    flags = {"model": target, "data": write_rows(tmp_path / "d.jsonl", rows), "out": out}
    flags |= {"max_new_tokens": 4, "temperature": 0.8}
    extract("generate", **flags)
    whole = out.read_bytes()
    out.write_bytes(whole[: len(whole) // 2])
    extract("generate", batch_size=1, **flags)
    assert out.read_bytes() == whole
    for other in ({"turns": ["0?", "Or?"]}, chat("0?")):
        write_rows(flags["data"], [other, *rows[1:]])
        assert "line 1 answers another prompt" in extract.refusal("generate", **flags)


def test_turns_that_do_not_fit_the_context_are_named(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"turns": ["Short?", "long " * 120, "Last?"]}])
    notes = extract.notes("generate", model=target, data=data, out=tmp_path / "o.jsonl", max_new_tokens=2)
    assert "line 1: its last 2 turns are left out: the prompt fills" in notes
    assert len(read_lines(tmp_path / "o.jsonl")[0]["messages"]) == 2


def test_a_batch_log_is_answered_and_what_is_not_read_is_named(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"hint": "Be kind.", "body": chat("q", "a", "r")}])
    flags = {"model": target, "data": data, "out": tmp_path / "o.jsonl", "columns": "messages=body.messages"}
    assert "hint" in extract.notes("generate", max_new_tokens=1, **flags)
    prompt, _ = split(read_lines(flags["out"])[0])
    assert transformers.AutoTokenizer.from_pretrained(target).decode(prompt).count("<|end|>") == 3
    assert "hint" not in extract.notes("generate", max_new_tokens=1, ignore_columns="hint", **flags)


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_logits_that_stop_being_finite_within_an_answer_end_the_command(temperature, tmp_path):
    folder = make_target(tmp_path / "m", tie_word_embeddings=False)
    flags = {"model": folder, "data": write_rows(tmp_path / "d.jsonl", token_rows(2)), "max_new_tokens": 8}
    extract("generate", out=tmp_path / "good.jsonl", temperature=temperature, **flags)
    model = load_target(folder)
    _, answer = split(read_lines(tmp_path / "good.jsonl")[1])
    model.get_input_embeddings().weight.data[answer[3]] = torch.inf
    model.save_pretrained(folder)
    error = extract.refusal("generate", out=tmp_path / "o.jsonl", temperature=temperature, **flags)
    assert "d.jsonl line 2 are not finite; check its weights" in error
    assert not (tmp_path / "o.jsonl").exists()
