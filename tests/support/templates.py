"""Real chat templates, from the `trl` package, and conversations that use all that they can express."""

import itertools
import re
from importlib.metadata import distribution

import transformers

from dflash_extract.chat.encoder import Encoder
from dflash_extract.inputs.rows import InputRow
from dflash_extract.settings import DataSettings
from dflash_extract.target.pretrained import PretrainedTarget
from support.helpers import REAL_MODEL

FOLDER = distribution("trl").locate_file("trl/chat_templates")
# The tokens at which each family's engine stops.
STOPS = {
    "qwen": ["<|im_end|>"],
    "smollm": ["<|im_end|>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "phi3": ["<|end|>"],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Today's weather.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
        },
    }
]


def text_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def model_with(name, folder):
    """A checkpoint with no weights: SmolLM2's tokenizer, that template and its special tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    stops = next((stops for family, stops in STOPS.items() if name.startswith(family)), ["</s>"])
    tags = re.findall(r"<[|\uff5c][^\s<>'\"]+>|<[^\s<>'\"]+\|>|<\w+_of_turn>", text_of(name))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": stops[0]})
    tokenizer.add_tokens(sorted({*tags, *stops}), special_tokens=True)
    if name.startswith(("qwen", "gemma")):
        tokenizer.add_tokens(["\n\n"])  # one token in their own vocabularies
    tokenizer.chat_template = text_of(name)
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.convert_tokens_to_ids(stops)}
    transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1 << 20, **ids).save_pretrained(folder)
    return folder


class Masker:
    def __init__(self, model, max_length=1 << 20, **flags):
        settings = DataSettings(model=str(model), data=["unused"], **flags)
        self.pretrained = PretrainedTarget(settings)
        self.encoder = Encoder(self.pretrained, settings, max_length)

    def encode(self, row):
        return self.encoder.documents(InputRow("chats.jsonl", 7, row))

    def __call__(self, row):
        """Each document as text, with its supervised spans in brackets."""
        encoded = self.encode(row)
        if encoded.fault:
            raise encoded.fault
        return [self.bracketed(each.ids.tolist(), each.mask.tolist()) for each in encoded.documents]

    def bracketed(self, ids, mask):
        spans = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
        decoded = [(on, self.pretrained.tokenizer.decode([token for token, _ in span])) for on, span in spans]
        return "".join(f"⟦{text}⟧" if on else text for on, text in decoded)


def answers(documents):
    return [span for text in documents for span in re.findall("⟦(.*?)⟧", text, re.S)]


def user(text):
    return {"role": "user", "content": text}


def said(text, reasoning=None, cities=()):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    optional = {"reasoning_content": reasoning, "thinking": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {key: value for key, value in optional.items() if value}


def result(text):
    return {"role": "tool", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
CONVERSATIONS = {
    "plain": {"messages": [user("Hi"), said("Hello."), user("Again"), said("Hello."), user("Café?"), said("Oui ☕")]},
    "system": {"messages": [SYSTEM, user("Hi"), said("Hello.")]},
    "reasoning": {"messages": [user("2+2?"), said("4", "Add them."), user("3+3?"), said("6", "Add again.")]},
    "tools": {
        "messages": [user("Oslo?"), said("", cities=["Oslo"]), result("Cold"), said("Cold."), user("Ta"), said("Bye.")],
        "tools": TOOLS,
    },
    "tools and reasoning": {
        "messages": [
            user("Oslo, Rome?"),
            *(said("", "First Oslo.", ["Oslo"]), result("Cold"), said("", "Now Rome.", ["Rome"]), result("Warm")),
            *(said("Cold, warm.", "Sum up."), user("Ta"), said("Bye.", "Leave.")),
        ],
        "tools": TOOLS,
    },
    "parallel": {
        "messages": [user("Both?"), said("", cities=["Oslo", "Rome"]), result("Cold"), result("Warm"), said("Mixed.")],
        "tools": TOOLS,
    },
}
