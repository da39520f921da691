"""`generate --server` against vLLM, which serves a tiny target that has learned to reason and to call a tool."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers

from support.helpers import STOP, chat, extract, load_target, make_target, read_lines, train, write_rows
from support.templates import Masker
from support.vllm_server import NEEDS_VLLM, vllm_serving

pytestmark = NEEDS_VLLM

# Like Qwen's, it drops the reasoning of the turns before the user's last.
TEMPLATE = """
{%- for tool in tools or [] %}<|turn|>tools {{ tool.function.name }}<|end|>{% endfor %}
{%- for m in messages %}<|turn|>{{ m.role }} {% set later = messages[loop.index:] | map(attribute="role") | list %}
    {%- if m.reasoning_content and "user" not in later %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content or "" }}
    {%- for call in m.tool_calls or [] %}<tool_call>
        {{- {"name": call.function.name, "arguments": call.function.arguments} | tojson }}</tool_call>
    {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant {% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"id": "old", "type": "function", "function": {"name": "sky", "arguments": {"city": "Oslo"}}}
WITH_TOOL = [
    {"role": "user", "content": "Coat?"},
    {"role": "assistant", "reasoning_content": "Look up.", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "old", "content": "Snow"},
    {"role": "assistant", "reasoning_content": "Cold.", "content": "Wear one."},
    {"role": "user", "content": "Hat?"},
    {"role": "assistant", "reasoning_content": "Still cold.", "content": "That too."},
]
QUESTIONS = [f"Count from {n}." for n in range(8)]


def counting(n):
    answer = {"role": "assistant", "reasoning_content": "Easy.", "content": " ".join(map(str, range(n, n + 14)))}
    return [{"role": "user", "content": QUESTIONS[n]}, answer]


def taught_target(folder):
    """Teach a random model the conversations above. vLLM's CPU attention needs heads of 32 channels or more."""
    make_target(folder, hidden_size=64, head_dim=32, num_attention_heads=2, num_hidden_layers=4, initializer_range=0.02)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    texts = [tokenizer.apply_chat_template(WITH_TOOL[:end], tools=TOOLS, tokenize=False) for end in (4, 6)]
    texts += [tokenizer.apply_chat_template(counting(n), tokenize=False) for n in range(len(QUESTIONS))]
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    # The second text shows the first two answers without their reasoning, which must not be learned.
    labels[1, : len(tokenizer.apply_chat_template(WITH_TOOL[:5], tools=TOOLS, return_dict=False))] = -100
    model = load_target(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(250):
        model(batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    # vLLM applies these unless a request turns them off.
    transformers.GenerationConfig(eos_token_id=STOP, repetition_penalty=50.0, do_sample=True, top_k=1).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The target with a drafter of ours, and the parsers that the quick start's recipe has too."""
    folder = tmp_path_factory.mktemp("vllm")
    target = taught_target(folder / "target")
    data = write_rows(folder / "chats.jsonl", [{"messages": counting(n)} for n in range(len(QUESTIONS))])
    extract("run", model=target, data=data, store=folder / "store", layers="0,2", codec="bf16", val_fraction=0)
    shape = {"block_size": 4, "num_draft_layers": 1, "head_dim": 32, "token_budget": 256, "max_anchors": 32}
    train("run", store=folder / "store", out=folder / "run", steps=60, lr=1e-2, optimizer="adamw", **shape)
    train("export", folder / "run", out=folder / "drafter", engine="vllm")

    speculation = {"method": "dflash", "model": str(folder / "drafter"), "num_speculative_tokens": 3}
    flags = ["--max-model-len", "256", "--speculative-config", json.dumps(speculation)]
    flags += ["--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with vllm_serving(target, *flags, log=folder / "vllm.log") as url:
        yield SimpleNamespace(url=url, target=target, drafter=folder / "drafter")


@pytest.fixture
def generate(served, tmp_path):
    """Answers rows into answers.jsonl, and returns the rows written and what the user was told."""

    def run(rows, **flags):
        where = {"data": write_rows(tmp_path / "d.jsonl", rows), "out": tmp_path / "answers.jsonl"}
        flags = {"max_new_tokens": 64} | flags
        notes = extract.notes("generate", model=served.target, server=served.url, **where, **flags)
        return read_lines(where["out"]), notes

    return run


def assert_greedy(row, target):
    """Check that what the row's documents supervise is the target's own greedy choice, and return how much it is."""
    model = load_target(target)
    supervised = 0
    for document in Masker(target).encode(row).documents:
        ids = torch.tensor(document.ids).long()
        taught = torch.tensor(document.mask[1:])
        with torch.no_grad():
            assert torch.equal(model(ids[None]).logits[0, :-1].argmax(1)[taught], ids[1:][taught])
        supervised += int(taught.sum())
    return supervised


def test_reasoning_and_calls_are_kept_and_shown_to_later_turns(generate, served):
    recorded = [
        message | {"reasoning_content": "Old."} if "tool_calls" in message else message for message in WITH_TOOL
    ]
    (row,), _ = generate([{"messages": recorded, "tools": TOOLS}])
    _, calling, result, *_ = row["messages"]
    answers = row["messages"][1::2]
    assert [(each["reasoning_content"], each["content"]) for each in answers] == [
        (each["reasoning_content"], each["content"]) for each in WITH_TOOL[1::2]
    ]
    (call,) = calling["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("sky", {"city": "Oslo"})
    assert result["tool_call_id"] == call["id"] != "old"

    tokenizer = transformers.AutoTokenizer.from_pretrained(served.target)
    for turn, answer in zip((1, 3, 5), answers, strict=True):
        prompt = tokenizer.apply_chat_template(WITH_TOOL[:turn], TOOLS, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(answer["prompt_token_ids"]) == prompt
        assert answer["token_ids"][-1] == STOP
    assert assert_greedy(row, served.target) == sum(len(answer["token_ids"]) for answer in answers)


def test_a_refused_prompt_costs_the_others_no_setting(generate, served):
    rows, notes = generate([chat("long " * 100), *map(chat, QUESTIONS)], concurrency=1, max_unusable=0.2)
    assert "status 400" in notes and "warning" not in notes
    assert [row["messages"][1]["content"] for row in rows] == [counting(n)[1]["content"] for n in range(8)]
    assert all(assert_greedy(row, served.target) == len(row["messages"][1]["token_ids"]) for row in rows)


def test_the_checkpoints_top_k_does_not_cut_samples(generate):
    rows, _ = generate([chat(QUESTIONS[0])] * 8, temperature=2, max_new_tokens=12)
    assert len({tuple(row["messages"][1]["token_ids"]) for row in rows}) > 1


def test_the_live_acceptance_length_is_evals_on_the_same_answers(generate, served, tmp_path):
    _, notes = generate(map(chat, QUESTIONS))
    live = float(re.search(r"live acceptance length ([\d.]+) over \d+ drafts, at [\d.,]+ tokens a second", notes)[1])
    assert "other traffic" not in notes
    answers = {"data": tmp_path / "answers.jsonl", "store": tmp_path / "store"}
    extract("run", model=served.target, like=served.drafter, val_fraction=1, **answers)
    replayed = train.json("eval", served.drafter, store=answers["store"])["acceptance_length"]
    assert replayed > 1.5
    assert live == pytest.approx(replayed, rel=0.01)
