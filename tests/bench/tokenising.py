"""Tokenising and masking against a bare `apply_chat_template`. docs/results.md reports it.

    python tests/bench/tokenising.py CHATS ...

CHATS are files of real conversations. Their messages also fill the long conversations.
"""

import json
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_extract.chat.adapt import adapted
from dflash_extract.chat.pool import encode_rows
from dflash_extract.chat.shapes import recognise
from dflash_extract.inputs.files import read_rows
from dflash_extract.inputs.rows import InputRow
from dflash_extract.inputs.sources import data_files
from dflash_extract.settings import DataSettings
from support.templates import Masker, model_with

TEMPLATES = [(name, {}) for name in ("smollm2", "llama3_1", "gemma3", "gemma4_v10", "gptoss", "qwen3", "qwen3_6")]
TEMPLATES += [("qwen3_6", {"preserve_thinking": True})]


def least_seconds(*works):
    """In turns, so that a change in the machine's speed meets all alike."""
    times = [[] for _ in works]
    for _ in range(2):
        for work, own in zip(works, times, strict=True):
            began = time.process_time()
            work()
            own.append(time.process_time() - began)
    return [min(own) for own in times]


def compare(masker, conversations, options):
    """On messages that the template accepts. `tokens` is ours over the bare call's, which has one document."""
    tokenizer, rows = masker.pretrained.tokenizer, []
    for each in conversations:
        template = masker.encoder._completions_for(each).template
        messages = [message.as_openai() for message in adapted(each.messages, template, lambda _: None)]
        rows.append({"messages": messages, "tools": each.tools, "chat_template_kwargs": options})

    def bare():
        results = (tokenizer.apply_chat_template(row["messages"], tools=row["tools"], **options) for row in rows)
        return sum(len(each["input_ids"]) for each in results)

    def ours():
        return sum(len(document.ids) for row in rows for document in masker.encode(row).documents)

    tokens, (theirs, own) = ours() / bare(), least_seconds(bare, ours)
    return {"time": round(own / theirs, 2), "tokens": round(tokens, 2), "ms": round(1000 * own, 1)}


def main():
    settings = DataSettings(model="unused", data=sys.argv[1:])
    with data_files(settings) as files:
        fields = [row.fields() for row in read_rows(files, settings)]
    real = [recognise(each, settings) for each in fields]
    texts = [message.content for each in real for message in each.messages if message.content][::-1]
    with tempfile.TemporaryDirectory() as folder:
        for name, options in TEMPLATES:
            masker = Masker(model_with(name, Path(folder, name)), max_length=1 << 16)
            result = {"template": name, "options": options, "real": compare(masker, real, options)}
            for turns in (2, 20, 200):
                roles = zip(cycle(("user", "assistant")), islice(cycle(texts), turns), strict=False)
                long = recognise({"messages": [{"role": role, "content": text} for role, text in roles]}, settings)
                result[f"{turns} turns"] = compare(masker, [long] * (200 // turns), options)
            print(json.dumps(result), flush=True)

        rows, rates = [InputRow("", 1, json.dumps(each)) for each in fields] * 30, {}
        for workers in (1, 2):
            own = DataSettings(model=masker.pretrained.name, data=["unused"], tokenise_workers=workers)
            results = encode_rows(rows, "documents", masker.pretrained, own, 8192)
            next(results)  # the workers have started
            began = time.perf_counter()
            rates[workers] = sum(1 for _ in results) / (time.perf_counter() - began)
        print(json.dumps({"rows_per_second_by_workers": rates}))


if __name__ == "__main__":
    main()
