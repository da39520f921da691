"""Tokenising and masking against a bare `apply_chat_template`.

    python tests/bench/tokenising.py CHATS ...

CHATS are files of real conversations. Their messages also fill the long conversations.
Each figure is the time to tokenise and mask, divided by that of the bare call.
"""

import json
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from dflash_extract.conversations.columns import parse_record
from dflash_extract.inputs.files import read_records
from dflash_extract.inputs.records import Record
from dflash_extract.inputs.sources import data_files
from dflash_extract.masks.adapt import adapt_messages
from dflash_extract.settings import DataSettings
from dflash_extract.tokenise.encoder import Encoder
from dflash_extract.tokenise.pool import encode_in_order
from support.templates import Masker, model_with

TEMPLATES = [(name, {}) for name in ("smollm2", "llama3_1", "gemma3", "gemma4_v10", "gptoss", "qwen3", "qwen3_6")]
TEMPLATES += [("qwen3_6", {"preserve_thinking": True})]


def least_seconds(*works):
    """Time the works in turns, so that a change in the machine's speed meets all alike."""
    times = [[] for _ in works]
    for _ in range(2):
        for work, own in zip(works, times, strict=True):
            began = time.process_time()
            work()
            own.append(time.process_time() - began)
    return [min(own) for own in times]


def accepted_row(masker, conversation, options):
    """Adapt a conversation beforehand, since the bare call would refuse some as they are."""
    template = masker.encoder.template(conversation.options, conversation.tools)
    adapted = adapt_messages(conversation.messages, conversation.tools, template, warn=lambda _: None)
    messages = [message.as_openai("reasoning_content", as_parts=False) for message in adapted]
    return {"messages": messages, "tools": conversation.tools, "chat_template_kwargs": options}


def compare(masker, conversations, options):
    """Return our time and our tokens as multiples of the bare call's, which makes one document of a conversation."""
    tokenizer = masker.pretrained.tokenizer
    rows = [accepted_row(masker, conversation, options) for conversation in conversations]

    def bare():
        results = (tokenizer.apply_chat_template(row["messages"], tools=row["tools"], **options) for row in rows)
        return sum(len(result["input_ids"]) for result in results)

    def ours():
        return sum(len(document.ids) for row in rows for document in masker.encode(row).documents)

    tokens = ours() / bare()
    bare_seconds, our_seconds = least_seconds(bare, ours)
    return {
        "time": round(our_seconds / bare_seconds, 2),
        "tokens": round(tokens, 2),
        "ms": round(1000 * our_seconds, 1),
    }


def long_conversation(texts, turns, settings):
    pairs = zip(cycle(("user", "assistant")), cycle(texts), strict=False)
    messages = [{"role": role, "content": text} for role, text in islice(pairs, turns)]
    return parse_record({"messages": messages}, settings)


def rows_per_second(pretrained, rows, workers):
    settings = DataSettings(model=pretrained.name, data=["unused"], tokenise_workers=workers)
    results = encode_in_order(rows, Encoder(pretrained, settings, 8192), Encoder.documents)
    next(results)  # the workers have started
    began = time.perf_counter()
    count = sum(1 for _ in results)
    return count / (time.perf_counter() - began)


def main():
    settings = DataSettings(model="unused", data=sys.argv[1:])
    with data_files(settings) as files:
        raw_rows = [row.fields() for row in read_records(files, settings)]
    real = [parse_record(row, settings) for row in raw_rows]
    texts = [message.content for conversation in real for message in conversation.messages if message.content]
    texts.reverse()
    with tempfile.TemporaryDirectory() as folder:
        for name, options in TEMPLATES:
            masker = Masker(model_with(name, Path(folder, name), whole_vocabulary=True), max_length=1 << 16)
            result = {"template": name, "options": options, "real": compare(masker, real, options)}
            for turns in (2, 20, 200):
                conversations = [long_conversation(texts, turns, settings)] * (200 // turns)
                result[f"{turns} turns"] = compare(masker, conversations, options)
            print(json.dumps(result), flush=True)

        rows = [Record("", 1, json.dumps(row)) for row in raw_rows] * 30
        rates = {workers: rows_per_second(masker.pretrained, rows, workers) for workers in (1, 2)}
        print(json.dumps({"rows_per_second_by_workers": rates}))


if __name__ == "__main__":
    main()
