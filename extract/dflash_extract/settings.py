"""The settings of `dflash-extract run` and `generate`."""

from pathlib import Path
from typing import Literal

from dflash_shared.settings import IntList, Place, Settings, setting

CodecName = Literal["bf16", "int8", "int4", "int2", "joint"]
_DEVICE = "Torch device; auto is the best one present."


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
    device: str = setting("auto", _DEVICE, "Compute", free=True)


class ExtractSettings(TargetSettings):
    store: Place = setting(..., "Folder or `s3://BUCKET/PREFIX` to write the store to.", "Store", free=True)
    layers: IntList | None = setting(
        None, "Anchor layers, as zero-based layer ids. Default: five, evenly spaced from 1 to L-3.", "Store"
    )
    codec: CodecName = setting("int4", "How the training split's states are stored.", "Store")
    top_k: int = setting(32, "Tokens kept of each teacher distribution; 0 stores no teacher.", "Store", ge=0)
    final_hidden: bool = setting(False, "Also store the head's input, which gives the exact teacher.", "Store")
    max_length: int = setting(8192, "Cut documents at this length, or at the target's limit.", "Store", ge=2)
    val_fraction: float = setting(
        0.02, "Share of documents held out, at most 2,000 of them; 1 holds out all.", "Store", ge=0, le=1
    )
    shard_tokens: int = setting(65536, "Most tokens in a shard, the unit of resuming.", "Store", ge=2)
    append: bool = setting(False, "Add this data to the store, with the store's settings.", "Store", free=True)
    dry_run: bool = setting(False, "Print tokens, bytes and free space, and write nothing.", "Store", free=True)
    recheck: bool = setting(True, "On a resume, read what is written and rewrite what is damaged.", "Store", free=True)
    workers: int | None = setting(
        None, "Processes, each with a copy of the target. Default: one, or all GPUs.", "Compute", free=True, ge=1
    )
    gpus_per_worker: int | None = setting(
        None, "GPUs that one copy is spread over. Default: as few as hold it.", "Compute", free=True, ge=1
    )
    batch_tokens: int | None = setting(
        None, "Tokens in one forward pass. Default: 2,048 on a CPU, 16,384 on a GPU.", "Compute", free=True, ge=1
    )


class VerifySettings(Settings):
    model: str | None = setting(None, "Also recompute a sample with this target, and compare.", "Sample")
    sample: int = setting(16, "Documents to recompute, evenly spread.", "Sample", ge=1)
    device: str = setting("auto", _DEVICE, "Sample")


class ConvertSettings(Settings):
    codec: CodecName | None = setting(None, "The copy's codec. Default: the store's.", "Copy")
    layers: IntList | None = setting(None, "Anchor layers to keep. Default: all.", "Copy", min_length=1)
    device: str = setting("auto", _DEVICE, "Copy")


class GenerateSettings(TargetSettings):
    out: Path = setting(..., "JSONL file to write token rows to.", "Answers", free=True)
    limit: int | None = setting(None, "Answer only the first N prompts.", "Answers", free=True, ge=1)
    max_new_tokens: int = setting(2048, "Longest answer.", "Answers", ge=1)
    temperature: float = setting(0.0, "Sampling temperature; 0 is greedy.", "Answers", ge=0)
    top_p: float = setting(1.0, "Sample from the tokens that hold this much probability.", "Answers", gt=0, le=1)
    top_k: int = setting(0, "Sample from this many tokens; 0 is all.", "Answers", ge=0)
    seed: int = setting(0, "Seed for sampling.", "Answers", ge=0)
    batch_size: int = setting(64, "Prompts answered together.", "Compute", free=True, ge=1)
