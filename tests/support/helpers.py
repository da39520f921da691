"""Small targets and data, made on the spot, and ways to call the commands."""

import hashlib
import json
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

from dflash_extract.cli import app as extract_app
from dflash_shared.store.codecs import Exact
from dflash_shared.store.reader import Document
from dflash_train.cli import app as train_app
from dflash_train.run.resolve import resolve
from dflash_train.settings import TrainSettings

ROOT = Path(__file__).parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, WIDTH, STOP = 264, 32, 2
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": STOP,
    "pad_token_id": STOP,
}
FAMILIES = {
    "llama": SIZES,
    "gemma2": SIZES | {"final_logit_softcapping": 1.5, "sliding_window": 8, "attn_logit_softcapping": None},
    "granite": SIZES | {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "phi": SIZES,
    "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": SIZES
    | {
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "mamba": {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 6, "tie_word_embeddings": False}
    | {"eos_token_id": STOP, "pad_token_id": STOP},
    "gpt2": {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": 6, "n_head": 4, "n_positions": 64}
    | {"bos_token_id": 0, "eos_token_id": STOP, "initializer_range": 0.1},
}
SMALL_DRAFTER = {"block_size": 4, "num_draft_layers": 2, "head_dim": 16, "token_budget": 256, "max_anchors": 32}
SMALL_DRAFTER |= {"optimizer": "adamw"}


def make_target(folder, family="llama", seed=0, tokenizer=True, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias, std=0.2)
    model.save_pretrained(folder)
    if tokenizer:
        special = ["<|bos|>", "<|turn|>", "<|end|>", "<|spare|>"]
        vocab = {token: index for index, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
        core = Tokenizer(models.BPE(vocab, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.add_special_tokens(special)
        wrapped = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE
        )
        wrapped.save_pretrained(folder)
    return folder


def load_target(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]  # str also splits at U+2028


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def token_rows(count, seed=0):
    """Random documents with two supervised spans each."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for _ in range(count):
        a, b, c, d = torch.randint(3, 12, (4,), generator=generator).tolist()
        tokens = torch.randint(4, 260, (a + b + c + d,), generator=generator).tolist()
        rows.append({"input_ids": tokens, "loss_mask": [0] * a + [1] * b + [0] * c + [1] * d})
    return rows


def document(mask, seed=0, layers=2):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(4, 260, (len(mask),), generator=generator)
    states = torch.randn(len(mask), layers, WIDTH, generator=generator).bfloat16()
    return Document("train", seed, tokens, torch.tensor(mask, dtype=torch.bool), states.unbind(1), Exact())


def resolved(store, **changes):
    return resolve(
        TrainSettings(**{"store": store.path, "out": "unused", "steps": 100} | SMALL_DRAFTER | changes), store
    )


def arguments(*words, **flags):
    result = [str(word) for word in words]
    for name, value in flags.items():
        result += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return result


class Command:
    """One of the two programs, called in this process. `name=value` becomes `--name value`."""

    def __init__(self, app):
        self.app = app

    def _invoke(self, status, words, flags):
        result = CliRunner().invoke(self.app, arguments(*words, **flags), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def __call__(self, *words, **flags):
        return self._invoke(0, words, flags).stdout

    def notes(self, *words, **flags):
        """What a command that succeeds tells the user on standard error."""
        return self._invoke(0, words, flags).stderr

    def json(self, *words, **flags):
        return json.loads(self(*words, json=True, **flags))

    def problems(self, store, **flags):
        """What `verify` finds."""
        result = self._invoke(1, ["verify", store, "--json"], flags)
        return json.loads(result.stdout)["problems"]

    def refusal(self, *words, **flags):
        """The error, which must be one sentence on the last line."""
        result = self._invoke(1, words, flags)
        *notes, line = result.stderr.splitlines()
        assert not result.stdout and not any("Traceback" in each or "error" in each for each in notes)
        assert line.startswith("error: ") and ". " not in line
        return line


extract, train = Command(extract_app), Command(train_app)


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def results(run):
    """All of a run that does not depend on the clock."""
    timings = ("tokens_per_second", "slots_per_second", "queue_depth", "data_wait_seconds", "seconds")
    timings += ("mfu", "peak_memory_bytes")
    lines = [{k: v for k, v in line.items() if k not in timings} for line in read_lines(run / "metrics.jsonl")]
    return lines, snapshot(run / "checkpoints")


def branching_rows(count, seed=0, longest_step=40):
    """Each row goes on from some point of an earlier one, or copies it, or starts anew. Their masks are unrelated."""
    rng = random.Random(seed)
    documents = [[]]
    for _ in range(count):
        earlier = rng.choice(documents)
        kept = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])][:300]
        new = rng.choice([0, 1, 2, rng.randint(3, longest_step)]) if len(kept) > 3 else longest_step
        documents.append(kept + [rng.randrange(4, 260) for _ in range(new)])
    rows = []
    for tokens in documents[1:]:
        cuts = sorted(rng.randrange(len(tokens) - 1) for _ in range(3))
        mask = [int(cuts[0] < place <= cuts[1] or place >= cuts[2]) for place in range(len(tokens))]
        rows.append({"input_ids": tokens, "loss_mask": mask})
    return rows


def growing_log(turns, seed):
    """A conversation as a server logs it: one row for each turn, with all the turns so far."""
    rng = random.Random(seed)
    tokens = list(range(4, 40))  # a system prompt
    mask = [0] * len(tokens)
    rows = []
    for _ in range(turns):
        tokens = tokens + [rng.randrange(4, 260) for _ in range(12)]
        mask = mask + [0] * 5 + [1] * 7
        rows.append({"input_ids": tokens, "loss_mask": mask})
    return rows
