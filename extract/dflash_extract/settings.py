"""The settings of `dflash-extract run` and `generate`."""

from pathlib import Path
from typing import Literal

from dflash_shared.settings import IntList, Settings, setting


class TargetSettings(Settings):
    # Free means only that the text may differ: what these name is compared by content on a resume.
    model: str = setting(..., "The target: a Hub id or a folder.", "Input", free=True, min_length=1)
    data: Path = setting(..., "JSONL rows of `messages`, or of `input_ids` and `loss_mask`.", "Input", free=True)
    revision: str | None = setting(None, "Branch, tag or commit of a Hub model.", "Input", free=True)
    chat_template: Path | None = setting(
        None, "Jinja file to use in place of the model's template.", "Input", free=True
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "The target's precision; auto is float32 on a CPU and the checkpoint's on a GPU.", "Compute"
    )
    device: str = setting("auto", "Torch device; auto is the best one present.", "Compute", free=True)


class ExtractSettings(TargetSettings):
    store: Path = setting(..., "Folder to write the store to.", "Store", free=True)
    layers: IntList | None = setting(
        None, "Anchor layers, as zero-based layer ids. Default: five, evenly spaced from 1 to L-3.", "Store"
    )
    codec: Literal["bf16"] = setting("bf16", "How the training split's states are stored.", "Store")
    top_k: int = setting(32, "Tokens kept of each teacher distribution; 0 stores no teacher.", "Store", ge=0)
    final_hidden: bool = setting(False, "Also store the head's input, which gives the exact teacher.", "Store")
    max_length: int = setting(8192, "Cut documents at this length, or at the target's limit.", "Store", ge=2)
    val_fraction: float = setting(
        0.02, "Share of documents held out, at most 2,000 of them; 1 holds out all.", "Store", ge=0, le=1
    )
    shard_tokens: int = setting(65536, "Most tokens in a shard, the unit of resuming.", "Store", ge=2)
    batch_tokens: int | None = setting(
        None, "Tokens in one forward pass. Default: 2,048 on a CPU, 16,384 on a GPU.", "Compute", free=True, ge=1
    )


class GenerateSettings(TargetSettings):
    out: Path = setting(..., "JSONL file to write token rows to.", "Answers", free=True)
    limit: int | None = setting(None, "Answer only the first N prompts.", "Answers", free=True, ge=1)
    max_new_tokens: int = setting(2048, "Longest answer.", "Answers", ge=1)
    temperature: float = setting(0.0, "Sampling temperature; 0 is greedy.", "Answers", ge=0)
    top_p: float = setting(1.0, "Sample from the tokens that hold this much probability.", "Answers", gt=0, le=1)
    top_k: int = setting(0, "Sample from this many tokens; 0 is all.", "Answers", ge=0)
    seed: int = setting(0, "Seed for sampling.", "Answers", ge=0)
    batch_size: int = setting(64, "Prompts answered together.", "Compute", free=True, ge=1)
