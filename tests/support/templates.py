"""Real chat templates, from the `trl` package, and conversations that use all that they can express."""

import functools
import itertools
import json
import re
from importlib.metadata import distribution

import transformers
from tokenizers import Tokenizer

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.inputs.records import Record
from dflash_extract.settings import DataSettings
from dflash_extract.tokenise.encoder import Encoder
from support.helpers import REAL_MODEL

FOLDER = distribution("trl").locate_file("trl/chat_templates")
SMALL_VOCABULARY = 4096  # loading all 49,152 of SmolLM2's tokens would take most of a test's time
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


def stops_of(name):
    for family, stops in STOPS.items():
        if name.startswith(family):
            return stops
    return ["</s>"]


@functools.cache
def small_tokenizer_json():
    """SmolLM2's tokenizer with only its first tokens, which are the bytes and the commonest merges."""
    spec = json.loads(transformers.AutoTokenizer.from_pretrained(REAL_MODEL).backend_tokenizer.to_str())
    vocab = {token: index for token, index in spec["model"]["vocab"].items() if index < SMALL_VOCABULARY}
    merges = [[left, right] for left, right in spec["model"]["merges"] if left + right in vocab]
    spec["model"] |= {"vocab": vocab, "merges": merges}
    return json.dumps(spec)


def model_with(name, folder, whole_vocabulary=False):
    """Write a checkpoint with no weights: SmolLM2's tokenizer, the named template and that one's special tokens."""
    if whole_vocabulary:
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    else:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(small_tokenizer_json()))
    stops = stops_of(name)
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
    """Encodes rows for a model, and shows their masks as text."""

    def __init__(self, model, max_length=1 << 20, **flags):
        settings = DataSettings(model=str(model), data=["unused"], **flags)
        self.pretrained = PretrainedTarget(settings)
        self.encoder = Encoder(self.pretrained, settings, max_length)

    def encode(self, row):
        return self.encoder.documents(Record("chats.jsonl", 7, row))

    def __call__(self, row):
        """Each document as text, with its supervised spans in brackets."""
        encoded = self.encode(row)
        if encoded.fault:
            raise encoded.fault
        return [self.bracketed(document.ids.tolist(), document.mask.tolist()) for document in encoded.documents]

    def bracketed(self, ids, mask):
        text = ""
        for supervised, run in itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
            piece = self.pretrained.tokenizer.decode([token for token, _ in run])
            text += f"⟦{piece}⟧" if supervised else piece
        return text


def answers(documents):
    """The supervised spans of the texts that a `Masker` gave."""
    return [span for text in documents for span in re.findall("⟦(.*?)⟧", text, re.S)]


def user(text):
    return {"role": "user", "content": text}


def said(text, reasoning=None, cities=()):
    """An assistant message, with a call of the weather tool for each city."""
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
