"""The settings of `dflash-extract`'s commands. Each field gives a flag and a line of the reference.

A `free` setting may change when a command resumes. The others shape its result, and must stay the same.
"""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from dflash_shared.errors import DFlashError
from dflash_shared.settings import DEFAULT_STALL_SECONDS, IntList, JsonObject, Place, Settings, setting

CodecName = Literal["bf16", "int8", "int4", "int2", "joint"]
EngineName = Literal["transformers", "vllm"]
Column = Literal[
    "messages", "tools", "system", "history", "prompt", "input", "completion", "reasoning", "text", "input_ids",
    "loss_mask", "role", "content", "turns", "finish_reason", "weight", "tool_calls", "images",
]  # fmt: skip
Role = Literal["system", "developer", "user", "assistant", "tool", "function_call"]
DEFAULT_SHARD_TOKENS = 65536

_COMMON = "Common options"  # the first panel of --help, since it has each command's first field
_BITS = "Compress hidden states by PCA to this many bits per value, from 0.25. Use it in place of --codec."
_DEVICE = "Torch device, such as cpu or cuda:1; auto picks the best one present."
_ENGINE_ARGS = 'Extra arguments for `vllm.LLM`, in JSON: `{"enable_expert_parallel": true}`.'
_FETCH_IMAGES = "Download images that are given by URL, from public addresses only."
_IMAGE_ROOT = "Folder that image paths start from, and must stay in. Default: that of the data file."
_GPUS_PER_WORKER = "Number of GPUs to shard each copy of the model over. Default: as few as hold it."
_LOWEST_TEMPERATURE = 1e-30  # logits that are divided by less can overflow
_MAX_LENGTH = "Truncate sequences to this many tokens, or to the model's context length."
_REMOTE_CODE = "Allow custom code from the model's repository to run, as in transformers."


def _pairs(given: Any) -> Any:
    """Parse a flag that may be repeated, each time as `NAME=VALUE,NAME=VALUE`. A dict is left as it is."""
    if isinstance(given, dict):
        return given
    pairs = {}
    for text in given:
        for pair in text.split(","):
            name, _, value = pair.partition("=")
            if not name.strip() or not value.strip():
                raise ValueError("write NAME=VALUE pairs, with commas between them")
            pairs[name.strip()] = value.strip()
    return pairs


def _names(given: Any) -> list[str]:
    """Parse a flag that may be repeated, each time as `A,B`. A name may have spaces in it."""
    texts = [given] if isinstance(given, str) else given
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def _text_encoding(name: str) -> str:
    """Check the name of an encoding, and return its standard spelling."""
    try:
        "a".encode(name)  # unlike a look-up, this also refuses codecs that are not for text, such as zlib
    except LookupError:
        raise ValueError("name an encoding, such as cp1252 or shift_jis") from None
    return codecs.lookup(name).name


def _usable_temperature(value: float) -> float:
    if 0 < value < _LOWEST_TEMPERATURE:
        raise ValueError(f"give 0 for greedy decoding, or at least {_LOWEST_TEMPERATURE}")
    return value


class _OneCoding(Settings):
    @model_validator(mode="after")
    def _require_one_coding(self) -> Self:
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        if "codec" in given and "bits" in given:
            raise DFlashError("--bits takes the place of --codec; give only one of them")
        return self


class ModelSettings(Settings):
    """Which target to use."""

    # These are free only in their text. On a resume, the files that they name are compared by content.
    model: str = setting(..., "Hub id or folder of the target or a PEFT adapter.", _COMMON, free=True, min_length=1)
    revision: str | None = setting(None, "Branch, tag or commit of a Hub model.", "Target", free=True)
    chat_template: Place | None = setting(None, "Jinja file to use as the chat template.", "Target", free=True)
    trust_remote_code: bool = setting(False, _REMOTE_CODE, "Target", free=True)
    processor_kwargs: JsonObject | None = setting(None, "Image processor arguments, in JSON, such as `size`.", "Images")


class DataSettings(ModelSettings):
    """Which records to read, and how to turn them into documents."""

    data: list[str] = setting(
        ...,
        "Dataset to read: a file, folder, glob, saved dataset, store, Hub id or `s3://` address. NAME is its source.",
        _COMMON,
        free=True,
        repeats="[NAME=]PATH",
    )
    source_column: str | None = setting(None, "Column or dotted path that names each record's source.", "Data")
    sample: int | None = setting(None, "Use a reproducible random sample of N records.", "Data", ge=1)
    data_config: str | None = setting(None, "Config (subset) of a Hub dataset.", "Data", free=True)
    data_split: str | None = setting(None, "Split of a Hub or saved dataset. Default: train.", "Data", free=True)
    columns: Annotated[dict[Column, str], BeforeValidator(_pairs)] | None = setting(
        None,
        "Map your column names, message keys or dotted paths: `prompt=query,messages=body.messages`.",
        "Data",
        repeats="KIND=NAME",
    )
    ignore_columns: Annotated[list[str], BeforeValidator(_names)] | None = setting(
        None,
        "Do not warn that these columns and message keys are unused; `*` is a wildcard.",
        "Data",
        free=True,
        repeats="A,B",
    )
    roles: Annotated[dict[str, Role], BeforeValidator(_pairs)] | None = setting(
        None, "Map your role names to chat roles: `client=user,agent=assistant`.", "Data", repeats="NAME=ROLE"
    )
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = setting(
        None, "Encoding of text files that have no byte order mark. Default: UTF-8.", "Data"
    )
    chat_template_kwargs: JsonObject | None = setting(
        None, 'Chat template arguments, in JSON: `{"enable_thinking": false}`.', "Data"
    )
    image_root: Place | None = setting(None, _IMAGE_ROOT, "Images", free=True)
    fetch_images: bool = setting(False, _FETCH_IMAGES, "Images", free=True)
    max_unusable: float = setting(0.1, "Fail if over this share of records is skipped.", "Data", free=True, ge=0, le=1)
    unusable_list: Place | None = setting(
        None, "Write every record that is skipped or changed to this JSONL file, with the cause.", "Data", free=True
    )
    tokenise_workers: int | None = setting(
        None, "Number of tokenising processes. Default: one per CPU core.", "Data", free=True, ge=1, le=1024
    )

    @field_validator("source_column", "columns", "roles", "encoding", mode="before")
    @classmethod
    def _empty_is_unset(cls, value: Any) -> Any:
        """`--columns ''` counts as given, so `--append` does not take the store's."""
        return None if value in ("", [""]) else value


class TargetSettings(DataSettings):
    """What the commands that run the target have in common."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "Dtype to run the model in; auto is float32 on a CPU and the checkpoint's on a GPU.", "Compute"
    )
    device: str = setting("auto", _DEVICE, "Compute", free=True)


class PreviewSettings(DataSettings):
    """The settings of `dflash-extract preview`."""

    show: int = setting(3, "Number of tokenised conversations to print.", "Preview", ge=0)
    limit: int = setting(10_000, "Number of records to read; 0 reads all.", "Preview", ge=0)
    max_length: int = setting(8192, _MAX_LENGTH, "Preview", ge=2)


class ExtractSettings(TargetSettings, _OneCoding):
    """The settings of `dflash-extract run`."""

    store: Place = setting(..., "Folder or `s3://BUCKET/PREFIX` to write the store to.", _COMMON, free=True)
    layers: IntList | None = setting(
        None, "Zero-based ids of the layers whose outputs are stored. Default: five, evenly spaced.", _COMMON
    )
    like: str | None = setting(
        None,
        "Store the layers that this drafter reads, besides any --layers: a run, folder or Hub id.",
        "Store",
        free=True,
    )
    codec: CodecName = setting(
        "int4", "Quantisation of the training split's hidden states. joint is only for existing stores.", _COMMON
    )
    bits: float | None = setting(None, _BITS, _COMMON, ge=0.25, le=2)
    top_k: int = setting(32, "Store the target's top-k log-probabilities, for distillation; 0 is none.", "Store", ge=0)
    final_hidden: bool = setting(False, "Also store the LM head's input, to distil from exact logits.", "Store")
    max_length: int = setting(8192, _MAX_LENGTH, _COMMON, ge=2)
    val_fraction: float = setting(
        0.02, "Share of conversations for validation, up to about 2,000 of them; 1 takes all.", "Store", ge=0, le=1
    )
    shard_tokens: int = setting(
        DEFAULT_SHARD_TOKENS,
        "Maximum tokens per shard, the unit of resuming. The default grows for a longer sequence or a large store.",
        "Store",
        ge=2,
        le=10**9,
    )
    share_prefixes: bool = setting(True, "Compute and store common prefixes, like system prompts, once.", "Store")
    append: bool = setting(
        False,
        "Add the data to an existing store, and inherit its settings. `--columns ''` clears one.",
        _COMMON,
        free=True,
    )
    dry_run: bool = setting(False, "Only estimate the store's size, GPU memory and GPU-hours.", _COMMON, free=True)
    plan_only: bool = setting(
        False, "Stop after tokenising, which needs no GPU. Repeat the command without it to finish.", "Store", free=True
    )
    recheck: bool = setting(True, "When resuming, verify checksums and rewrite damaged files.", "Store", free=True)
    engine: EngineName = setting("transformers", "Library that runs the model. It is fixed for a store.", _COMMON)
    engine_args: JsonObject | None = setting(None, _ENGINE_ARGS, "Compute", free=True)
    workers: int | None = setting(
        None,
        "Number of data-parallel processes. Default: enough to use all GPUs, or one on a CPU.",
        "Compute",
        free=True,
        ge=1,
        le=256,
    )
    gpus_per_worker: int | None = setting(None, _GPUS_PER_WORKER, "Compute", free=True, ge=1, le=256)
    stall_seconds: float = setting(
        DEFAULT_STALL_SECONDS,
        "Timeout for one batch, after which a worker is ended. With S3 the default is 1800.",
        "Compute",
        free=True,
        gt=0,
        le=1e6,
    )
    batch_tokens: int | None = setting(
        None,
        "Tokens per forward pass. Default: 2,048 on a CPU, 16,384 on a GPU.",
        "Compute",
        free=True,
        ge=1,
        le=10**9,
    )
    pack: bool = setting(True, "Pack sequences without padding, if the model allows it.", "Compute", free=True)
    compile: bool | None = setting(
        None,
        "Use `torch.compile` on packed sequences. Default: on for a model on one GPU, or on any number with vLLM.",
        "Compute",
        free=True,
    )

    def result_settings(self) -> dict[str, Any]:
        settings = super().result_settings()
        if self.bits is not None:
            settings["codec"] = None  # its default plays no part
        return settings


class VerifySettings(Settings):
    """The settings of `dflash-extract verify`."""

    model: str | None = setting(None, "Also compare a sample's hidden states with this model's.", "Sample")
    sample: int = setting(16, "Number of sequences that --model recomputes.", "Sample", ge=1)
    data: list[str] | None = setting(None, "Data with the images. Default: the store's.", "Sample", repeats="PATH")
    image_root: Place | None = setting(None, "Folder that image paths start from. Default: the store's.", "Sample")
    fetch_images: bool = setting(False, _FETCH_IMAGES, "Sample")
    trust_remote_code: bool = setting(False, _REMOTE_CODE, "Sample")
    device: str = setting("auto", _DEVICE, "Sample")
    engine: EngineName | None = setting(None, "Library that runs --model. Default: the store's.", "Sample")
    engine_args: JsonObject | None = setting(None, _ENGINE_ARGS, "Sample")
    gpus_per_worker: int | None = setting(None, _GPUS_PER_WORKER, "Sample", ge=1, le=256)


class ConvertSettings(_OneCoding):
    """The settings of `dflash-extract convert`."""

    codec: CodecName | None = setting(
        None,
        "Quantisation of the copy's hidden states. Default: the store's. joint is only for a store that has it.",
        "Copy",
    )
    bits: float | None = setting(None, _BITS, "Copy", ge=0.25, le=2)
    layers: IntList | None = setting(None, "Ids of the stored layers to keep. Default: all.", "Copy", min_length=1)
    source: list[str] | None = setting(None, "Keep only this source's documents.", "Copy", repeats="NAME")
    sample: int | None = setting(None, "Keep a reproducible random sample of N documents.", "Copy", ge=1)
    add_store: list[Place] | None = setting(None, "Also copy this store of the same target.", "Copy", repeats="STORE")
    anonymise: bool = setting(False, "Leave out all file names, local paths and source names, to publish it.", "Copy")
    device: str = setting("auto", _DEVICE, "Copy")


class RemoveSettings(DataSettings):
    """The settings of `dflash-extract remove`. Those about reading --data default to the store's."""

    data: list[str] = setting(None, "Remove the conversations in this dataset.", _COMMON, repeats="PATH")
    source: list[str] | None = setting(None, "Remove this source's documents.", _COMMON, repeats="NAME")
    yes: bool = setting(False, "Do not ask for confirmation.", _COMMON)
    model: str = setting(None, "Model whose tokenizer reads --data. Default: the store's target.", "Target")


class InfoSettings(Settings):
    """The settings of `dflash-extract info`."""

    card: bool = setting(False, "Write a dataset card for the Hub to the store's README.md.", "Card")
    describe_data: bool = setting(False, "Let the card, and the store, name sources, files and local paths.", "Card")


class GenerateSettings(TargetSettings):
    """The settings of `dflash-extract generate`."""

    out: Place = setting(..., "JSONL file to write the answers to.", _COMMON, free=True)
    limit: int | None = setting(None, "Answer only the first N prompts.", "Answers", free=True, ge=1)
    max_new_tokens: int = setting(2048, "Maximum number of tokens per answer.", _COMMON, ge=1, le=10**9)
    temperature: Annotated[float, AfterValidator(_usable_temperature)] = setting(
        0.0, "Sampling temperature; 0 is greedy.", _COMMON, ge=0, le=1e6
    )
    top_p: float = setting(1.0, "Nucleus sampling: keep the top tokens up to this probability.", "Answers", gt=0, le=1)
    top_k: int = setting(0, "Sample from this many likeliest tokens; 0 is all.", "Answers", ge=0)
    seed: int = setting(0, "Seed for sampling.", "Answers", ge=0)
    batch_size: int = setting(64, "Prompts per batch, without --server.", "Compute", free=True, ge=1, le=10**9)
    server: str | None = setting(
        None,
        "URL of an OpenAI-compatible server that runs the target. Its key is `OPENAI_API_KEY`.",
        "Server",
        free=True,
    )
    concurrency: int = setting(64, "Number of concurrent requests to --server.", "Server", free=True, ge=1, le=4096)
    timeout: float = setting(1800.0, "Timeout of a request to --server, in seconds.", "Server", free=True, gt=0, le=1e6)
    retry_seconds: float = setting(
        600.0, "Keep retrying an unreachable --server for this many seconds.", "Server", free=True, ge=0, le=1e6
    )

    def sampling(self) -> dict[str, Any]:
        """The settings that decide what the answers are, which are recorded beside them."""
        names = {"max_new_tokens", "temperature", "top_p", "top_k", "seed", "chat_template_kwargs"}
        return self.model_dump(include=names | ({"processor_kwargs"} if self.processor_kwargs else set()))
