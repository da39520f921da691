"""The settings of `dflash-train run`, `eval`, `export` and `bench`.

`--help` is built from this module, so it must not import torch.
"""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dflash_shared.settings import (
    DEFAULT_STALL_SECONDS,
    IntList,
    Place,
    Settings,
    flag,
    parsed_json,
    setting,
    split_commas,
)
from dflash_shared.terminal import note

# Every kind of drafter, by its name in `--drafter`. `drafter/kinds.py` imports these classes, and says how to add one.
DRAFTER_CLASSES = {
    "dflash": "dflash_train.drafter.model:Drafter",
    "dspark": "dflash_train.drafter.dspark:DSpark",
    "dflash2": "dflash_train.drafter.dflash2:DFlash2",
    "lilicorr": "dflash_train.drafter.lilicorr:LiLiCorr",
    "dspine": "dflash_train.drafter.dspine:DSpine",
}
if TYPE_CHECKING:  # a type checker cannot read a Literal out of a table
    DrafterKind = str
else:
    DrafterKind = Literal[*DRAFTER_CLASSES]

DEFAULT_EPOCHS = 6
ADAMW_LR = 6e-4
ABSOLUTE_NOISE = 0.05
MOMENTUM, SHORT_RUN_MOMENTUM, SHORT_RUN = 0.95, 0.85, 2000  # stale gradients hold a short run back
SMALL_HIDDEN_SIZE = 1024  # a target with a smaller hidden size gets the small defaults
# The large default and the small one. The first is the published size, for a node of 8 GPUs. The second suits a CPU.
_DEFAULTS_BY_SIZE: dict[str, tuple[Any, Any]] = {
    "num_draft_layers": (5, 2),
    "block_size": (16, 8),
    "token_budget": (8192, 1024),
    "max_anchors": (512, 160),
    "rows_per_step": (8, 1),
    "rank": (256, 64),
    "lr": (1e-3, 3e-3),
    "train_vocab": (32_768, 4096),
}
# Each key's setting decides the default of the setting that is its value.
DERIVED = {"optimizer": "lr", "block_size": "gamma", "noise_start": "noise_end"}

Precision = Literal["auto", "float32", "bfloat16"]
_COMMON = "Options"  # the first panel of `run --help`, which has the flags that most people need
_CHECKPOINT = "Which checkpoint of a run: last, a step number, or best (by validation acceptance length)."
_PRECISION = "Compute dtype for matmuls. Weights stay in float32. auto is bfloat16 on a GPU, else float32."
_DEVICE = "Torch device, such as cpu or cuda. auto picks a GPU if there is one."
_YARN_EXAMPLE = '{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}'
_Weight = Annotated[float, Field(ge=0, le=1e15)]
_NsSteps = Annotated[Literal[3, 5], BeforeValidator(lambda given: int(given) if given in ("3", "5") else given)]
_Beta = Annotated[float, Field(ge=0, lt=1)]
_Counts = Annotated[
    list[Annotated[int, Field(ge=1, le=1024)]],
    Field(min_length=1),
    BeforeValidator(split_commas),
    AfterValidator(lambda counts: sorted(set(counts))),
]
_Budget = Annotated[int, Field(ge=1, le=4096)]


def defaults_for(hidden_size: int, optimizer: str = "muon") -> dict[str, Any]:
    is_small = hidden_size < SMALL_HIDDEN_SIZE
    by_size = {name: small if is_small else large for name, (large, small) in _DEFAULTS_BY_SIZE.items()}
    return by_size | ({"lr": ADAMW_LR} if optimizer == "adamw" else {})


def _by_size(name: str) -> str:
    """Return the help's sentence on a default that depends on the target's hidden size."""
    large, small = _DEFAULTS_BY_SIZE[name]
    return f"Default: {large}, or {small} below hidden size {SMALL_HIDDEN_SIZE:,}."


def _weights_by_name(given: Any) -> Any:
    """Parse a flag that may be repeated, each time as `NAME=WEIGHT` or several of those with commas between."""
    if isinstance(given, dict):
        return given
    weights = {}
    for text in _as_list(given):
        for pair in re.split(r"(?<=[\d.]),(?=.+=)", str(text)):
            name, _, weight = pair.rpartition("=")
            if not name.strip() or name.strip() in weights:
                raise ValueError("write NAME=WEIGHT, once for each source")
            weights[name.strip()] = weight
    return weights


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


class Yarn(BaseModel):
    """YaRN RoPE scaling, under the keys that transformers, vLLM and SGLang all read alike."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rope_type: Literal["yarn"]
    factor: float = Field(ge=1, le=1e4)
    original_max_position_embeddings: int = Field(ge=1, le=10**9)
    beta_fast: float = Field(32.0, gt=0)
    beta_slow: float = Field(1.0, gt=0)
    truncate: bool = Field(True, exclude_if=lambda is_on: is_on)  # round the ramp's ends; gpt-oss does not

    @model_validator(mode="before")
    @classmethod
    def _with_known_keys(cls, given: Any) -> Any:
        keys = parsed_json(given)
        if not isinstance(keys, dict):
            return keys
        keys = {"rope_type" if name == "type" else name: value for name, value in keys.items()}  # its older name
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        if keys.get("rope_type") != "yarn" or not required <= set(keys) <= set(cls.model_fields):
            raise ValueError(f"write {_YARN_EXAMPLE}, with no other keys but beta_fast, beta_slow and truncate")
        return keys

    @property
    def sharpening(self) -> float:
        """The factor on queries and keys that makes up for the flatter attention over a longer context."""
        return 1 + 0.1 * math.log(self.factor)

    @property
    def positions(self) -> int:
        """The longest context that engines then allow."""
        return int(self.factor * self.original_max_position_embeddings)


class Continuation(BaseModel):
    """How a run continues another's checkpoint. The defaults are those of a run that starts at step 0."""

    step: int = 0  # of that checkpoint
    rows_after_step: int = 0  # the step after which the present data order began
    tokens_before: int = 0  # that were seen until then
    rate_after_step: int = 0  # the step after which the learning rate's schedule began
    derived_ramps: list[str] = []  # the warmups whose shares were worked out from the parent's
    excluded_sources: list[str] = []  # at weight 0 in the parent, which holds even if the present stores lack them
    highest_noise: float | None = None  # the level at the checkpoint, which a longer schedule must not climb back from
    has_default_noise: bool = False  # its level follows the epochs, and so will that of a run that continues it


class TrainSettings(Settings):
    """The settings of `run`. None stands for a default that depends on the store; `run/resolve.py` fills it in."""

    store: Place = setting(..., "The store to train from: a folder, or an `s3://` or `hf://` URL.", _COMMON, free=True)
    out: Place = setting(..., "Folder or `s3://` URL for the config, metrics and checkpoints.", _COMMON, free=True)
    steps: int | None = setting(None, "Number of optimiser steps. Give this or --epochs.", _COMMON, ge=1)
    epochs: int | None = setting(
        None, f"Number of passes over the training data. Default: {DEFAULT_EPOCHS}.", _COMMON, ge=1, le=100_000
    )
    seed: int = setting(0, "Seed for the initial weights, data order, anchors and noise.", _COMMON, ge=0, lt=2**63)
    control: bool = setting(False, "Train on random hidden states, as a baseline for what tokens alone give.", "Data")
    init: str | None = setting(
        None, "Fine-tune this drafter (a run, a folder or a Hub id), keeping its architecture.", _COMMON, min_length=1
    )
    from_checkpoint: str | None = setting(
        None, "Continue `RUN` or `RUN:STEP` in a new run, with its optimiser state and settings.", _COMMON, min_length=1
    )
    other_target: bool = setting(
        False, "Allow an --init or --from-checkpoint trained for another target of the same shape.", "Data", free=True
    )

    add_store: Annotated[list[Place], BeforeValidator(_as_list)] | None = setting(
        None, "Also train on this store of the same target, whatever its codec.", "Data", free=True, repeats="PATH"
    )
    keep_stores: bool = setting(
        True, "With --from-checkpoint, also train on that run's added stores.", "Data", free=True
    )
    mix: Annotated[dict[str, _Weight], BeforeValidator(_weights_by_name)] | None = setting(
        None,
        "A source's share of the supervised tokens; 0 leaves it out. If any weight is above 0, unnamed sources get 1.",
        "Data",
        repeats="NAME=WEIGHT",
    )
    fraction: float = setting(
        1.0, "Train on this fraction of each source's conversations, sampled by --seed.", "Data", gt=0, le=1
    )

    device: str = setting("auto", _DEVICE, _COMMON, free=True)
    workers: int | None = setting(
        None, "Data-parallel processes. Default: one for each GPU, or one on a CPU.", _COMMON, free=True, ge=1, le=256
    )
    fsdp: bool = setting(
        False,
        "With several workers, save memory by resharding each layer after its forward pass.",
        "Devices",
        free=True,
    )
    stall_seconds: float = setting(
        DEFAULT_STALL_SECONDS,
        "Timeout for a hung worker. Several workers then restart from the last checkpoint; a single one exits. "
        "With S3 the default is 1800.",
        "Devices",
        free=True,
        gt=0,
        le=1e6,
    )
    compile: bool | None = setting(None, "Use `torch.compile`. Default: on for a GPU.", "Devices", free=True)
    flex_attention: bool = setting(True, "On a GPU, use FlexAttention, not eager attention.", "Devices", free=True)
    precision: Literal[Precision, "float8"] = setting(
        "auto", f"{_PRECISION} A CPU emulates float8.", _COMMON, free=True
    )

    token_budget: int | None = setting(
        None,
        f"Maximum tokens in a packed sequence. {_by_size('token_budget')} Long documents and short answers raise it.",
        _COMMON,
        ge=2,
        le=10**9,
    )
    max_batch_size: int = setting(64, "Maximum documents in a packed sequence.", "Batches", ge=1)
    max_anchors: int | None = setting(
        None, f"Maximum draft blocks in a packed sequence. {_by_size('max_anchors')}", "Batches", ge=1, le=10**9
    )
    rows_per_step: int | None = setting(
        None, f"Global batch size, in packed sequences. {_by_size('rows_per_step')}", _COMMON, ge=1, le=65_536
    )
    prefetch: int = setting(
        4, "Batches to load ahead in the background; 0 turns that off.", "Batches", free=True, ge=0, le=1024
    )
    cache_dir: Path | None = setting(None, "Cache of a remote store; HF_HOME for hf://.", "Batches", free=True)
    cache_gb: float = setting(100.0, "Maximum size of that cache, in GB.", "Batches", free=True, gt=0, le=1e4)

    drafter: DrafterKind = setting("dflash", "Drafter architecture: DFlash or one of its successors.", _COMMON)
    layers: IntList | None = setting(
        None, "Target layers whose hidden states the drafter reads. Default: all in the store.", "Drafter", min_length=1
    )
    block_size: int | None = setting(
        None, f"Tokens in a draft block, counting its anchor token. {_by_size('block_size')}", _COMMON, ge=2, le=1024
    )
    num_draft_layers: int | None = setting(
        None, f"Transformer layers in the drafter. {_by_size('num_draft_layers')}", _COMMON, ge=1, le=128
    )
    num_heads: int | None = setting(
        None, "Attention heads. Default: about hidden size / --head-dim, at most 32.", "Drafter", ge=1, le=1024
    )
    num_kv_heads: int | None = setting(
        None, "Key-value heads. Default: about a quarter of --num-heads.", "Drafter", ge=1, le=1024
    )
    head_dim: int | None = setting(
        None,
        "Attention head size. Default: 128, or 64 below hidden size 2,048.",
        "Drafter",
        ge=2,
        le=4096,
        multiple_of=2,
    )
    intermediate_size: int | None = setting(
        None, "MLP size. Default: a dense target's, else three times the hidden size.", "Drafter", ge=1, le=10**6
    )
    sliding_layers: int = setting(0, "How many of the first layers have a sliding window.", "Drafter", ge=0, le=128)
    sliding_window: int = setting(2048, "Attention window of --sliding-layers, in tokens.", "Drafter", ge=2, le=10**9)
    causal_sliding: bool = setting(True, "Make sliding-window layers causal within a draft block.", "Drafter")
    rope_theta: float | None = setting(
        None, "RoPE base. Default: the target's, else 1,000,000.", "Drafter", ge=1e-6, le=1e30
    )
    rope_scaling: Yarn | None = setting(None, f"YaRN RoPE scaling, in JSON: `{_YARN_EXAMPLE}`.", "Drafter")
    mask_token_id: int | None = setting(
        None, "Token id that fills a block's draft positions. Default: an unused or rare one.", "Drafter", ge=0
    )
    rank: int | None = setting(
        None,
        "Size of a successor's addition: the rank of dspark's and dflash2's token tables, lilicorr's hidden size, or "
        f"dspine's message size. {_by_size('rank')} The large default is 1,024 for lilicorr and 512 for dspine.",
        "Drafter",
        ge=0,
        le=65_536,
    )
    convolutions: bool = setting(False, "Give lilicorr's layers the convolutions that dflash2 always has.", "Drafter")
    sample_from_anchor: bool | None = setting(
        None,
        "Also draft a token at a block's first position. Default: on for dspark only. Not for lilicorr or dspine.",
        "Drafter",
    )
    local_start: bool | None = setting(
        None,
        "Start with attention on nearby tokens, and small logits. Default: on, except with --init.",
        "Drafter",
    )

    loss: Literal["ce", "kl", "tv", "l1"] = setting(
        "kl", "Cross-entropy to the tokens, or KL or total variation to the target's logits; l1 is twice tv.", "Loss"
    )
    ce_share: float = setting(0.0, "Fraction of cross-entropy mixed into --loss kl, tv or l1.", "Loss", ge=0, le=1)
    teacher: Literal["top-k", "exact"] = setting(
        "top-k", "Distil from the stored top-k logits, or from all logits (needs a store with --final-hidden).", "Loss"
    )
    strict_selector: bool | None = setting(
        None, "Train dflash2's selector only at positions whose label is among its candidates. Default: on.", "Loss"
    )
    weighting: Literal["decay", "streak", "tree"] = setting(
        "streak", "Loss weights within a block: exponential decay, D-PACE (streak), or D-PACE for draft trees.", "Loss"
    )
    gamma: float | None = setting(
        None, "Decay length of --weighting decay. Default: 7 for block size 16, 4 for 8.", "Loss", ge=1e-6
    )
    streak_alpha: float = setting(0.5, "Smoothing of --weighting streak and tree.", "Loss", ge=0, le=1)
    tree_budget: int = setting(64, "Nodes in the draft tree that --weighting tree trains for.", "Loss", ge=1)
    train_vocab: int | None = setting(
        None, f"Tokens in the sampled softmax; 0 uses the full vocabulary. {_by_size('train_vocab')}", "Loss", ge=0
    )

    noise_type: Literal["gaussian", "uniform"] = setting(
        "gaussian", "Noise added to the hidden states. Its level is a standard deviation or a half-width.", "Noise"
    )
    noise_start: float | None = setting(
        None,
        "Noise level after --noise-warmup; 0 turns noise off. Default: a relative level that grows with the run's "
        f"epochs, or {ABSOLUTE_NOISE} with --noise-end or --noise-scale absolute.",
        "Noise",
        ge=0,
        le=1e6,
    )
    noise_end: float | None = setting(
        None, "Last step's noise level. Default: a fifth of a given --noise-start, else half.", "Noise", ge=0, le=1e6
    )
    noise_warmup: float = setting(0.04, "Fraction of the steps over which noise rises from 0.", "Noise", ge=0, le=1)
    noise_schedule: Literal["cosine", "linear", "constant"] = setting(
        "cosine", "How the noise level moves from --noise-start to --noise-end.", "Noise"
    )
    noise_layers: IntList | None = setting(None, "Target layers that get noise. Default: all but the deepest.", "Noise")
    noise_scale: Literal["absolute", "relative"] | None = setting(
        None,
        "Unit of the noise level: absolute, as for a level that you give, or each channel's standard deviation.",
        "Noise",
    )

    optimizer: Literal["adamw", "muon"] = setting(
        "muon", "Optimiser for the weight matrices. AdamW always trains norms and token tables.", "Optimiser"
    )
    lr: float | None = setting(
        None, f"Peak learning rate. {_by_size('lr')} With AdamW, {ADAMW_LR}.", _COMMON, gt=0, le=1e30
    )
    lr_schedule: Literal["cosine", "linear", "constant", "wsd"] = setting(
        "cosine", "Learning rate schedule after --warmup; wsd is warmup-stable-decay.", "Optimiser"
    )
    lr_decay: float = setting(0.2, "Fraction of the steps in the decay of --lr-schedule wsd.", "Optimiser", gt=0, le=1)
    betas: Annotated[tuple[_Beta, _Beta], BeforeValidator(split_commas)] = setting(
        (0.9, 0.95), "AdamW's betas.", "Optimiser"
    )
    muon_momentum: float | None = setting(
        None,
        f"Muon's momentum. Default: {MOMENTUM}, or {SHORT_RUN_MOMENTUM} for up to {SHORT_RUN:,} steps.",
        "Optimiser",
        ge=0,
        lt=1,
    )
    muon_ns_steps: _NsSteps = setting(
        3, "Muon's Newton-Schulz steps. 5 is torch's Muon, and costs twice as much.", "Optimiser"
    )
    weight_decay: float = setting(0.0, "Decoupled weight decay, for weight matrices only.", "Optimiser", ge=0, le=1e6)
    warmup: float = setting(0.04, "Fraction of the steps in the learning rate's warmup.", "Optimiser", ge=0, le=1)
    clip: float = setting(1.0, "Maximum gradient norm; 0 turns clipping off.", "Optimiser", ge=0)

    log_every: int = setting(10, "Steps between lines of metrics.jsonl.", "Logging", free=True, ge=1)
    eval_every: int = setting(
        1000, "Steps between validations, with one at the end; 0 turns them off.", _COMMON, free=True, ge=0
    )
    eval_documents: int = setting(64, "Held-out documents in each validation.", "Logging", free=True, ge=1)
    checkpoint_every: int = setting(500, "Steps between checkpoints, with one at the end.", _COMMON, free=True, ge=1)
    keep_checkpoints: int = setting(2, "Latest checkpoints to keep, beside the best one.", "Logging", free=True, ge=1)
    tensorboard: bool = setting(False, "Also log to TensorBoard, in `tensorboard/` in the run.", "Logging", free=True)
    wandb: bool = setting(False, "Also log to Weights & Biases, set up by `WANDB_` variables.", "Logging", free=True)

    @classmethod
    def merge(cls, base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """Lay flags, or a sweep's variant, over the values of a config file."""
        from dflash_shared.upgrade.runs import upgraded_config

        base = upgraded_config(base)
        if "steps" in changes or "epochs" in changes:  # they say the same thing, so either replaces both
            base = {name: value for name, value in base.items() if name not in ("steps", "epochs")}
        # A saved config holds every derived value, and those would otherwise stay behind unnoticed.
        for source, derived in DERIVED.items():
            if source not in changes or derived in changes or derived not in base:
                continue
            new_value = str(changes[source])  # a flag's value is still text here
            is_switched_off = new_value in ("0", "0.0")  # and then nothing reads the derived value
            if new_value != str(base.get(source)) and not is_switched_off:
                note(f"{flag(source)} is changed, and {derived} = {base[derived]} is still the file's")
        return base | changes


class ResolvedSettings(TrainSettings):
    """The same settings with nothing left to a default."""

    steps: int
    rows_per_step: int
    token_budget: int
    max_anchors: int
    block_size: int
    num_draft_layers: int
    layers: list[int]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    rope_theta: float
    mask_token_id: int
    gamma: float
    noise_start: float
    noise_end: float
    noise_scale: Literal["absolute", "relative"]
    noise_layers: list[int]
    lr: float
    muon_momentum: float
    rank: int
    train_vocab: int
    sample_from_anchor: bool
    local_start: bool
    strict_selector: bool
    inherited: dict[str, Any] = Field({}, exclude=True)  # fields of --init's config that have no setting
    continuation: Continuation = Field(Continuation(), exclude=True)


class PilotSettings(Settings):
    """The settings of `pilot`."""

    store: Place = setting(..., "A small store with many of the target's layers.", "Pilot")
    out: Place = setting(..., "Folder for the chosen layers and the sweep that checks them.", "Pilot")
    config: Place | None = setting(None, "TOML file with settings of `run`, for every drafter.", "Pilot")
    steps: int = setting(500, "Optimiser steps of each run.", "Pilot", ge=1)
    seeds: int = setting(3, "Runs that check each set of layers.", "Pilot", ge=1, le=100)
    device: str = setting("auto", _DEVICE, "Pilot")


class ReplaySettings(Settings):
    """The settings of a replay. These are also the keys of a sweep's `[eval]` table."""

    store: Place | None = setting(None, "The store whose answers are replayed.", "Replay")
    split: Literal["val", "train", "all"] = setting("val", "Which split of the store to replay.", "Replay")
    limit: int | None = setting(None, "Replay only this many documents, evenly spaced.", "Replay", ge=1)
    tree_budget: Annotated[list[_Budget], BeforeValidator(split_commas)] | None = setting(
        None,
        "Also replay draft trees of this many tokens (one size or several). No engine verifies trees yet.",
        "Replay",
    )
    checkpoint: Annotated[str, BeforeValidator(str)] = setting("last", _CHECKPOINT, "Replay")
    precision: Precision = setting("auto", _PRECISION, "Replay")
    speculative_tokens: int | None = setting(
        None, "Tokens to draft at a time, as set in an engine. Default: the full block.", "Replay", ge=1
    )
    costs: Place | None = setting(
        None, "Costs file from `bench`, to predict the speed-up by speculative tokens and concurrency.", "Speed-up"
    )

    @property
    def budgets(self) -> list[int]:
        return sorted(set(self.tree_budget or ()))


class CompareSettings(ReplaySettings):
    """The settings with which `report` replays several drafters."""

    device: str = setting("auto", _DEVICE, "Replay")


class EvalSettings(CompareSettings):
    """The settings of `eval`."""

    store: Place = setting(..., "The store whose answers are replayed.", "Replay")
    draft_cost: float | None = setting(
        None,
        "Time to draft a block, in plain decoding steps. Gives an estimate of the speed-up.",
        "Speed-up",
        ge=0,
        le=1e6,
    )
    verify_cost: float = setting(
        1.0, "Time to verify a block or a tree, in plain decoding steps.", "Speed-up", gt=0, le=1e6
    )


class ExportSettings(Settings):
    """The settings of `export`."""

    out: Place = setting(..., "Folder for the config, the weights and a model card.", "Export")
    format: Literal["dflash", "transformers"] | None = setting(
        None, "Weight layout: DFlash's published one, or transformers'. Default: the engine's, else dflash.", "Export"
    )
    engine: Literal["vllm", "sglang", "llama.cpp", "tensorrt-llm", "dflash", "transformers"] | None = setting(
        None, "Refuse to export unless this engine can serve the drafter.", "Export"
    )
    checkpoint: Annotated[str, BeforeValidator(str)] = setting("last", _CHECKPOINT, "Export")
    overwrite: bool = setting(False, "Replace an earlier export in --out.", "Export")
    describe_data: bool = setting(False, "List the training sources and file names in the model card.", "Export")
    draft_vocab: int | None = setting(
        None, "Keep only this many tokens of the LM head, the commonest in the training answers.", "Export", ge=2
    )
    store: Place | None = setting(
        None, "Where the run's store is now, if it has moved. --draft-vocab reads it.", "Export"
    )
    costs: Place | None = setting(
        None, "Costs file from `bench`, for the model card. Default: `costs.json` in --out or the run.", "Export"
    )

    @property
    def layout(self) -> str:
        """The format to write, which follows from the engine unless it was given."""
        return self.format or ("transformers" if self.engine == "transformers" else "dflash")


class BenchSettings(Settings):
    """The settings of `bench`."""

    store: Place = setting(..., "The store whose held-out prompts are sent. It need only be planned.", "Engine")
    engine: Literal["llama.cpp", "vllm", "sglang"] = setting(
        ..., "The serving engine to start, on localhost.", "Engine"
    )
    engine_path: Path | None = setting(
        None, "The engine's executable. Default: `llama-server`, `vllm` or `sglang` on PATH.", "Engine"
    )
    engine_args: str = setting("", "More flags for the engine, quoted as in a shell.", "Engine")
    model: str | None = setting(
        None, "Target model for the engine (GGUF for llama.cpp). Default: a local store's.", "Engine", min_length=1
    )
    engine_drafter: str | None = setting(
        None, "Drafter for the engine (GGUF for llama.cpp). Default: DRAFTER.", "Engine", min_length=1
    )
    timeout: float = setting(
        1800.0, "Seconds to wait for the engine's start, or for an answer.", "Engine", gt=0, le=1e6
    )

    concurrency: _Counts = setting([1, 8], "Numbers of concurrent requests to measure.", "Measurement")
    speculative_tokens: _Counts | None = setting(
        None, "Numbers of tokens to draft. Default: 1 to 5, 7, 11, 15 and the full block.", "Measurement"
    )
    prompts: int = setting(16, "Prompts in a measurement; at least twice --concurrency.", "Measurement", ge=1, le=10**5)
    max_new_tokens: int = setting(
        256, "Maximum tokens to generate, up to the stored answer's length.", "Measurement", ge=2
    )
    rounds: int = setting(3, "Repeats of each measurement. Each one restarts the engine.", "Measurement", ge=1, le=100)
    out: Place | None = setting(
        None, "The costs file to write. Default: `costs.json` in a local DRAFTER, or else here.", "Measurement"
    )

    block_size: _Counts = setting([2, 4, 8, 16], "Block sizes to time.", "Without DRAFTER")
    num_draft_layers: _Counts = setting([2, 5], "Numbers of drafter layers to time.", "Without DRAFTER")
    draft_vocab: int | None = setting(
        None, "Time drafters whose LM head has only this many tokens.", "Without DRAFTER", ge=2
    )
