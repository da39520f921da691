"""The settings of `dflash-train run`, `eval`, `export` and `bench`.

`--help` is built from this module, so it must not import torch.
"""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dflash_shared.settings import IntList, Place, Settings, flag, parsed_json, setting, split_commas
from dflash_shared.terminal import note
from dflash_shared.upgrade import upgraded_config

# Every kind of drafter, by its name in `--drafter`. `drafter/kinds.py` imports these classes, and says how to add one.
DRAFTER_CLASSES = {
    "dflash": "dflash_train.drafter.model:Drafter",
    "dspark": "dflash_train.drafter.dspark:DSpark",
    "dflash2": "dflash_train.drafter.dflash2:DFlash2",
    "lilicorr": "dflash_train.drafter.lilicorr:LiLiCorr",
}
if TYPE_CHECKING:  # a type checker cannot read a Literal out of a table
    DrafterKind = str
else:
    DrafterKind = Literal[*DRAFTER_CLASSES]

DEFAULT_EPOCHS = 6
ADAMW_LR = 6e-4
SMALL_WIDTH = 1024  # a target that is narrower than this gets the small defaults
# The large defaults have the published sizes, for a node of 8 GPUs. The small ones suit a CPU.
LARGE_DEFAULTS = {
    "num_draft_layers": 5,
    "block_size": 16,
    "token_budget": 8192,
    "max_anchors": 512,
    "rows_per_step": 8,
    "rank": 256,
    "lr": 1e-3,
    "train_vocab": 32_768,
}
SMALL_DEFAULTS = {
    "num_draft_layers": 2,
    "block_size": 8,
    "token_budget": 1024,
    "max_anchors": 160,
    "rows_per_step": 1,
    "rank": 64,
    "lr": 3e-3,
    "train_vocab": 4096,
}
# Each key's setting decides the default of the setting that is its value.
DERIVED = {"optimizer": "lr", "block_size": "gamma", "noise_start": "noise_end"}

Precision = Literal["auto", "float32", "bfloat16"]
_CHECKPOINT = "Of a run: last, a step, or best, which has the highest validation acceptance length."
_PRECISION = "Compute dtype for matmuls; auto is bfloat16 on a GPU, else float32."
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


def default_gamma(block_size: int) -> float:
    return 1 + 0.375 * block_size  # the line through the published (8, 4) and (16, 7)


def _by_size(name: str) -> str:
    """Return the help's sentence on a default that depends on the target's width."""
    return f"Default: {LARGE_DEFAULTS[name]}, or {SMALL_DEFAULTS[name]} below width {SMALL_WIDTH:,}."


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
    """YaRN's stretching of RoPE, under the keys that transformers, vLLM and SGLang all read alike."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rope_type: Literal["yarn"]
    factor: float = Field(ge=1, le=1e4)
    original_max_position_embeddings: int = Field(ge=1, le=10**9)
    beta_fast: float = Field(32.0, gt=0)
    beta_slow: float = Field(1.0, gt=0)
    truncate: bool = Field(True, exclude_if=lambda is_on: is_on)  # the blend's ends to whole pairs; gpt-oss does not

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
    """How a run goes on from another's checkpoint. The defaults are those of a run that starts at step 0."""

    step: int = 0  # of that checkpoint
    rows_after_step: int = 0  # the step after which the order of the present data began
    tokens_before: int = 0  # that were seen until then
    rate_after_step: int = 0  # the step after which the learning rate's schedule began
    derived_ramps: list[str] = []  # the settings whose shares were worked out from the parent's
    excluded_sources: list[str] = []  # at weight 0 in the parent, which holds even if the present stores lack them
    highest_noise: float | None = None  # the level at the checkpoint, which a longer schedule must not climb back from


class TrainSettings(Settings):
    """The settings of `run`. None stands for a default that depends on the store, which `resolve` fills in."""

    store: Place = setting(..., "The store to train from: a folder or `s3://BUCKET/PREFIX`.", "Run", free=True)
    out: Place = setting(..., "Folder for the run's config, metrics and checkpoints.", "Run", free=True)
    steps: int | None = setting(None, "Optimiser steps.", "Run", ge=1)
    epochs: int | None = setting(
        None, f"Passes over the store, in place of steps. Default: {DEFAULT_EPOCHS}.", "Run", ge=1, le=100_000
    )
    seed: int = setting(0, "Decides initial weights, order, anchors and noise.", "Run", ge=0, lt=2**63)
    control: bool = setting(False, "Replace the states by random ones, to measure what tokens alone give.", "Run")
    init: str | None = setting(None, "Start from this run, folder or Hub id, and take its shape.", "Run", min_length=1)
    from_checkpoint: str | None = setting(
        None,
        "`RUN` or `RUN:STEP` to go on from, with its weights, optimiser, step count and settings.",
        "Run",
        min_length=1,
    )
    other_target: bool = setting(
        False, "Allow an --init or --from-checkpoint that is for other weights of the same shape.", "Run", free=True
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
        1.0, "Train on this share of each source's conversations, drawn by --seed.", "Data", gt=0, le=1
    )

    device: str = setting("auto", "Torch device; auto is the best one present.", "Devices", free=True)
    workers: int | None = setting(
        None, "Processes. Default: one, or one for each GPU.", "Devices", free=True, ge=1, le=256
    )
    fsdp: bool = setting(
        False, "With several workers, save memory by gathering a layer's weights for each pass.", "Devices", free=True
    )
    stall_seconds: float = setting(
        600.0, "End the job if a rank makes no progress for this long.", "Devices", free=True, gt=0, le=1e6
    )
    compile: bool | None = setting(None, "Use `torch.compile`. Default: on a GPU.", "Devices", free=True)
    flex_attention: bool = setting(True, "On a GPU, use FlexAttention and not plain products.", "Devices", free=True)
    precision: Literal[Precision, "float8"] = setting(
        "auto", f"{_PRECISION} A CPU emulates float8. Weights stay in float32.", "Devices", free=True
    )

    token_budget: int | None = setting(
        None,
        f"Most tokens in one packed row. {_by_size('token_budget')} Long documents and short answers raise it.",
        "Batches",
        ge=2,
        le=10**9,
    )
    max_batch_size: int = setting(64, "Most documents in one packed row.", "Batches", ge=1)
    max_anchors: int | None = setting(
        None, f"Most anchors in one packed row. {_by_size('max_anchors')}", "Batches", ge=1, le=10**9
    )
    rows_per_step: int | None = setting(
        None, f"Rows in one optimiser step, over all workers. {_by_size('rows_per_step')}", "Batches", ge=1, le=65_536
    )
    prefetch: int = setting(
        4, "Steps read ahead in the background; 0 reads in the loop.", "Batches", free=True, ge=0, le=1024
    )
    cache_dir: Path | None = setting(
        None, "Folder for a local copy of a remote store's documents.", "Batches", free=True
    )
    cache_gb: float = setting(100.0, "Largest size of that copy.", "Batches", free=True, gt=0, le=1e4)

    drafter: DrafterKind = setting("dflash", "DFlash, or one of its successors.", "Drafter")
    layers: IntList | None = setting(None, "Anchor layers to read. Default: all in the store.", "Drafter", min_length=1)
    block_size: int | None = setting(
        None, f"Slots in a block, the anchor's included. {_by_size('block_size')}", "Drafter", ge=2, le=1024
    )
    num_draft_layers: int | None = setting(
        None, f"The drafter's layers. {_by_size('num_draft_layers')}", "Drafter", ge=1, le=128
    )
    num_heads: int | None = setting(
        None, "Query heads. Default: about width / head size, at most 32.", "Drafter", ge=1, le=1024
    )
    num_kv_heads: int | None = setting(
        None, "Key and value heads. Default: about a quarter as many.", "Drafter", ge=1, le=1024
    )
    head_dim: int | None = setting(
        None, "Head size. Default: 128, or 64 below width 2,048.", "Drafter", ge=2, le=4096, multiple_of=2
    )
    intermediate_size: int | None = setting(
        None, "MLP size. Default: a dense target's, else three times the width.", "Drafter", ge=1, le=10**6
    )
    sliding_layers: int = setting(0, "How many of the first layers have a sliding window.", "Drafter", ge=0, le=128)
    sliding_window: int = setting(
        2048, "Positions that a sliding layer sees, its own included.", "Drafter", ge=2, le=10**9
    )
    causal_sliding: bool = setting(
        True, "In sliding layers, a slot attends to no later slot of its block. Full layers attend to all.", "Drafter"
    )
    rope_theta: float | None = setting(
        None, "RoPE base. Default: the target's, else 1,000,000.", "Drafter", ge=1e-6, le=1e30
    )
    rope_scaling: Yarn | None = setting(None, f"YaRN, in JSON: `{_YARN_EXAMPLE}`.", "Drafter")
    mask_token_id: int | None = setting(None, "Default: an id that the store never uses.", "Drafter", ge=0)
    rank: int | None = setting(
        None,
        f"Of the token tables of dspark and dflash2, or lilicorr's reranker's width. {_by_size('rank')} "
        f"For lilicorr, 1,024 in place of {LARGE_DEFAULTS['rank']}.",
        "Drafter",
        ge=0,
        le=65_536,
    )
    convolutions: bool = setting(False, "Give lilicorr's layers the convolutions that dflash2 always has.", "Drafter")
    sample_from_anchor: bool | None = setting(
        None, "The anchor's slot drafts too. Default: on for dspark, else off. Not for lilicorr.", "Drafter"
    )
    local_start: bool | None = setting(
        None, "Begin with heads that attend to the last few positions. Default: on, except with --init.", "Drafter"
    )

    loss: Literal["ce", "kl", "tv", "l1"] = setting(
        "kl", "Cross-entropy to the tokens, or KL or total variation to the teacher; l1 is twice tv.", "Loss"
    )
    ce_share: float = setting(0.0, "Share of cross-entropy mixed into kl, tv or l1.", "Loss", ge=0, le=1)
    teacher: Literal["top-k", "exact"] = setting("top-k", "For kl, tv and l1; exact needs --final-hidden.", "Loss")
    strict_selector: bool = setting(
        False, "Train dflash2's selector only at slots whose label is among their candidates.", "Loss"
    )
    weighting: Literal["decay", "streak", "tree"] = setting("streak", "How the slots of a block are weighted.", "Loss")
    gamma: float | None = setting(None, "Decay length. Default: 7 for block 16, 4 for block 8.", "Loss", ge=1e-6)
    streak_alpha: float = setting(0.5, "Smoothing of the streak and tree weights.", "Loss", ge=0, le=1)
    tree_budget: int = setting(64, "Nodes of the tree that tree weights are meant for.", "Loss", ge=1)
    train_vocab: int | None = setting(
        None,
        f"Tokens in the sampled softmax of a packed sequence; 0 is the whole vocabulary. {_by_size('train_vocab')}",
        "Loss",
        ge=0,
    )

    noise_type: Literal["gaussian", "uniform"] = setting(
        "gaussian", "The level is a standard deviation for gaussian and a half-width for uniform.", "Noise"
    )
    noise_start: float = setting(0.05, "Level at the end of the ramp; 0 turns noise off.", "Noise", ge=0, le=1e6)
    noise_end: float | None = setting(
        None, "Level at the last step. Default: a fifth of the start.", "Noise", ge=0, le=1e6
    )
    noise_warmup: float = setting(0.04, "Share of the steps in the ramp from 0.", "Noise", ge=0, le=1)
    noise_schedule: Literal["cosine", "linear", "constant"] = setting("cosine", "The path after the ramp.", "Noise")
    noise_layers: IntList | None = setting(None, "Layers that get noise. Default: all but the deepest.", "Noise")
    noise_scale: Literal["absolute", "relative"] = setting(
        "absolute", "Relative measures the level in each channel's standard deviations.", "Noise"
    )

    optimizer: Literal["adamw", "muon"] = setting(
        "muon", "With muon, AdamW still trains norms and tables.", "Optimiser"
    )
    lr: float | None = setting(
        None, f"Peak learning rate. {_by_size('lr')} With AdamW, {ADAMW_LR}.", "Optimiser", gt=0, le=1e30
    )
    lr_schedule: Literal["cosine", "linear", "constant", "wsd"] = setting(
        "cosine", "The rate after its warm-up; wsd holds it, and then lowers it in a line.", "Optimiser"
    )
    lr_decay: float = setting(0.2, "For wsd, the share of the steps in which the rate falls.", "Optimiser", gt=0, le=1)
    betas: Annotated[tuple[_Beta, _Beta], BeforeValidator(split_commas)] = setting(
        (0.9, 0.95), "AdamW's betas.", "Optimiser"
    )
    muon_momentum: float = setting(
        0.95, "Muon's momentum; a short run learns faster with less.", "Optimiser", ge=0, lt=1
    )
    muon_ns_steps: _NsSteps = setting(
        3, "Muon's Newton-Schulz steps. 5 is torch's Muon, and costs twice as much.", "Optimiser"
    )
    weight_decay: float = setting(0.0, "Decoupled decay of the matrices.", "Optimiser", ge=0, le=1e6)
    warmup: float = setting(0.04, "Share of the steps in the rate's warm-up.", "Optimiser", ge=0, le=1)
    clip: float = setting(1.0, "Largest gradient norm; 0 does not clip.", "Optimiser", ge=0)

    log_every: int = setting(10, "Steps between lines of metrics.jsonl.", "Records", free=True, ge=1)
    eval_every: int = setting(
        1000, "Steps between validations, with one at the end; 0 has none.", "Records", free=True, ge=0
    )
    eval_documents: int = setting(64, "Documents in a validation.", "Records", free=True, ge=1)
    checkpoint_every: int = setting(500, "Steps between checkpoints, with one at the end.", "Records", free=True, ge=1)
    keep_checkpoints: int = setting(2, "How many of the latest stay, beside the best.", "Records", free=True, ge=1)
    tensorboard: bool = setting(False, "Also log to `tensorboard/` in the run.", "Records", free=True)
    wandb: bool = setting(False, "Also log to Weights & Biases, as its `WANDB_` variables say.", "Records", free=True)

    @classmethod
    def merge(cls, base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """Lay flags, or a sweep's variant, over the values of a config file."""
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
    noise_end: float
    noise_layers: list[int]
    lr: float
    rank: int
    train_vocab: int
    sample_from_anchor: bool
    local_start: bool
    inherited: dict[str, Any] = Field({}, exclude=True)  # fields of --init's config that have no setting
    continuation: Continuation = Field(Continuation(), exclude=True)


class ReplaySettings(Settings):
    """The settings of a replay. These are also the keys of a sweep's `[eval]` table."""

    store: Place | None = setting(None, "The store whose answers are replayed.", "Replay")
    split: Literal["val", "train", "all"] = setting("val", "Which documents.", "Replay")
    limit: int | None = setting(None, "Only this many, evenly spread.", "Replay", ge=1)
    tree_budget: Annotated[list[_Budget], BeforeValidator(split_commas)] | None = setting(
        None,
        "Also replay trees of this many drafted tokens; one budget or several. No engine verifies trees yet.",
        "Replay",
    )
    checkpoint: Annotated[str, BeforeValidator(str)] = setting("last", _CHECKPOINT, "Replay")
    precision: Precision = setting("auto", _PRECISION, "Replay")
    speculative_tokens: int | None = setting(
        None, "Draft this many tokens at a time, as an engine can. Default: the whole block.", "Replay", ge=1
    )
    costs: Place | None = setting(
        None, "A file from `bench`. Predicts the speed-up for each number of speculative tokens and load.", "Speed-up"
    )

    @property
    def budgets(self) -> list[int]:
        return sorted(set(self.tree_budget or ()))


class EvalSettings(ReplaySettings):
    """The settings of `eval`."""

    store: Place = setting(..., "The store whose answers are replayed.", "Replay")
    device: str = setting("auto", "Torch device; auto is the best one present.", "Replay")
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


class CompareSettings(ReplaySettings):
    """The settings with which `report` replays several drafters."""

    device: str = setting("auto", "Torch device; auto is the best one present.", "Replay")


class ExportSettings(Settings):
    """The settings of `export`."""

    out: Place = setting(..., "Folder for the config, the weights and a model card.", "Export")
    format: Literal["dflash", "transformers"] | None = setting(
        None, "The published layout, or the one for transformers. Default: the engine's, else dflash.", "Export"
    )
    engine: Literal["vllm", "sglang", "llama.cpp", "tensorrt-llm", "dflash", "transformers"] | None = setting(
        None, "Refuse unless this engine can serve it.", "Export"
    )
    checkpoint: Annotated[str, BeforeValidator(str)] = setting("last", _CHECKPOINT, "Export")
    overwrite: bool = setting(False, "Replace an earlier export in that folder.", "Export")
    describe_data: bool = setting(False, "Name the sources and files that were trained on, without paths.", "Export")
    draft_vocab: int | None = setting(
        None, "Keep only this many tokens of the LM head, the commonest in the training answers.", "Export", ge=2
    )
    store: Place | None = setting(None, "For --draft-vocab, if the run's --store has moved.", "Export")
    costs: Place | None = setting(
        None, "A file from `bench` for this drafter, for the card. Default: `costs.json` in --out or the run.", "Export"
    )

    @property
    def layout(self) -> str:
        """The format to write, which follows from the engine unless it was given."""
        if self.format:
            return self.format
        return "transformers" if self.engine == "transformers" else "dflash"


class BenchSettings(Settings):
    """The settings of `bench`."""

    store: Place = setting(..., "The store whose held-out prompts are sent. It need only be planned.", "Engine")
    engine: Literal["llama.cpp", "vllm", "sglang"] = setting(..., "The engine to start, on loopback.", "Engine")
    engine_path: Path | None = setting(
        None, "Its program. Default: `llama-server`, `vllm` or `sglang` on PATH.", "Engine"
    )
    engine_args: str = setting("", "More flags for the engine, quoted as in a shell.", "Engine")
    model: str | None = setting(
        None, "The target that it loads; for llama.cpp a GGUF file. Default: a local store's.", "Engine", min_length=1
    )
    engine_drafter: str | None = setting(
        None, "The drafter that it loads; for llama.cpp a GGUF file. Default: DRAFTER.", "Engine", min_length=1
    )
    timeout: float = setting(
        1800.0, "Seconds to wait for the engine's start, or for an answer.", "Engine", gt=0, le=1e6
    )

    concurrency: _Counts = setting([1, 8], "Numbers of requests in flight.", "Measurement")
    speculative_tokens: _Counts | None = setting(
        None, "Numbers of tokens to draft. Default: 1 to 5, 7, 11, 15 and the whole block.", "Measurement"
    )
    prompts: int = setting(16, "Prompts at each load, or twice its concurrency if more.", "Measurement", ge=1, le=10**5)
    max_new_tokens: int = setting(256, "Longest answer; none is longer than the stored one.", "Measurement", ge=2)
    rounds: int = setting(
        3, "How often each row is timed. Each time starts the engine anew.", "Measurement", ge=1, le=100
    )
    out: Place | None = setting(
        None, "The costs file to write. Default: `costs.json` in a local DRAFTER, or else here.", "Measurement"
    )

    block_size: _Counts = setting([2, 4, 8, 16], "Block sizes to time.", "Without DRAFTER")
    num_draft_layers: _Counts = setting([2, 5], "Depths to time.", "Without DRAFTER")
    draft_vocab: int | None = setting(
        None, "Time them as `export --draft-vocab` would make them.", "Without DRAFTER", ge=2
    )
