"""The costs file: what `dflash-train bench` measured in one engine. `eval`, `report` and `export` read it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

import torch
import xxhash
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.storage.json_text import to_json
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import TargetInfo
from dflash_shared.terminal import note
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.dspark import DSpark
from dflash_train.drafter.kinds import DRAFTERS

COSTS_FILE = "costs.json"
COSTS_VERSION = 1
# A result's `method` is one of these, or the kind of the drafter that was given.
NO_DRAFTER, NGRAM, MTP, UNTRAINED = "none", "ngram", "mtp", "untrained"


class Shape(BaseModel):
    """What the cost of a draft depends on."""

    model_config = ConfigDict(frozen=True)

    kind: str
    num_draft_layers: PositiveInt
    draft_vocab: PositiveInt
    weights: PositiveInt  # that one pass multiplies by, the LM head's included
    weights_per_token: NonNegativeInt = 0  # and then again for each drafted token, as with DSpark's Markov head

    @classmethod
    def of(cls, config: DrafterConfig, draft_vocab: int) -> Self:
        with torch.device("meta"):
            drafter = DRAFTERS[config.drafter](config)
        token_table = (config.vocab_size, config.rank)  # of which the pass itself reads few rows
        own_weights = sum(each.numel() for each in drafter.parameters() if each.shape != token_table)
        return cls(
            kind=config.drafter,
            num_draft_layers=len(config.windows),
            draft_vocab=draft_vocab,
            weights=own_weights + draft_vocab * config.width,
            weights_per_token=draft_vocab * config.rank if isinstance(drafter, DSpark) else 0,
        )

    def weights_for(self, speculative_tokens: int) -> int:
        return self.weights + speculative_tokens * self.weights_per_token


class Result(BaseModel):
    """One way to decode, at one load. docs/speed.md explains the keys."""

    model_config = ConfigDict(allow_inf_nan=False)

    method: str
    speculative_tokens: NonNegativeInt
    concurrency: PositiveInt
    tokens_per_second: PositiveFloat
    speed_up: PositiveFloat
    interval: tuple[float, float] | None
    acceptance_length: PositiveFloat
    prompts: PositiveInt
    different_outputs: NonNegativeInt
    step_cost: PositiveFloat  # of drafting and verifying once, in plain decoding steps
    shape: Shape | None = None  # of one of our drafters, trained or not
    # For an untrained shape, the acceptance lengths that give a speed-up of 1 and of 2. None is out of its reach.
    break_even: float | None = None
    to_double: float | None = None


class Costs(BaseModel):
    """It names no path, file or argument of the engine, since it may be published beside a drafter."""

    format_version: int = COSTS_VERSION
    engine: str
    engine_version: str
    model: str  # what the engine loaded: its Hub id, or see `local_model`
    drafter_dtype: str | None = None  # of a GGUF file
    machine: str  # its first GPU, whether or not the engine used that
    target_shape: tuple[int, int, int]  # hidden size, vocabulary size and layers
    target_weights: PositiveInt
    drafter_digest: str | None  # see `weights_digest`
    prompt_tokens: NonNegativeInt  # means
    answer_tokens: NonNegativeInt
    prefill_share: dict[int, Annotated[float, Field(ge=0, lt=1)]]  # of the time without a drafter, by concurrency
    results: list[Result]

    def best(self, concurrency: int, *, ours: bool = False) -> Result:
        """Return the fastest result that can be served, or with `ours` the fastest of the drafter that was given."""
        rows = [row for row in self.results if row.concurrency == concurrency and row.method != UNTRAINED]
        return max((row for row in rows if row.shape or not ours), key=lambda row: row.speed_up)

    @property
    def setup(self) -> str:
        """What was timed, in words."""
        drafter = f" and a drafter in {self.drafter_dtype}" if self.drafter_dtype else ""
        return f"{self.model}{drafter}, in {self.engine} {self.engine_version}, on a machine with {self.machine}"

    def require_target(self, target: TargetInfo) -> None:
        if self.target_shape != target.shape:
            raise DFlashError(
                f"--costs were measured for {self.model}, not {target.model}; run `bench` for this target"
            )


def local_model(target: TargetInfo) -> str:
    """Describe a target that is not on the Hub without its folder's name, which may be private."""
    return f"a local {target.model_type} model"


def target_weights(target: TargetInfo) -> int:
    """Estimate how many weights one pass of the target multiplies by, as if it were a dense transformer."""
    layer = target.width * (3 * target.width + 3 * (target.intermediate_size or 3 * target.width))
    return target.num_layers * layer + target.vocab_size * target.width


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Identify an export by two of its tensors: `fc`, which every step of training changes, and any `d2t`."""
    tensors = [weights[name] for name in ("fc.weight", "encoder.fc.weight", "d2t") if name in weights]
    return xxhash.xxh3_64_hexdigest(b"".join(each.view(torch.uint8).numpy().tobytes() for each in tensors))


def file_place(path: Path | str) -> tuple[Location, str]:
    """Split the path of a file, which may be on S3, into its folder and its name."""
    folder, name = os.path.split(path)
    return Location(folder or "."), name


def write_costs(path: Path | str, costs: Costs) -> None:
    """Write the file. One that is there may have taken hours to measure, so it is kept under another name."""
    folder, name = file_place(path)
    earlier = folder.read(name)
    if earlier:
        kept = f"{name.removesuffix('.json')}-{xxhash.xxh32_hexdigest(earlier)}.json"
        folder.write(kept, earlier)
        note(f"kept the earlier {name} as {kept}")
    folder.write(name, (to_json(costs.model_dump(), indent=2) + "\n").encode())
    note(f"wrote {path}")


def read_costs(path: Path | str) -> Costs:
    folder, name = file_place(path)
    content = folder.read(name)
    if content is None:
        raise DFlashError(f"there is no file {path}; give the costs file that `dflash-train bench` wrote")
    try:
        values = json.loads(content)
        require_version(values["format_version"], COSTS_VERSION, path)
        costs = Costs.model_validate(values)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise DFlashError(f"{path} has no valid {key}; give a costs file as `dflash-train bench` wrote it") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise DFlashError(f"{path} is not a costs file; give one that `dflash-train bench` wrote") from None
    timed_loads = {row.concurrency for row in costs.results if row.shape and row.speculative_tokens}
    if not timed_loads or timed_loads != set(costs.prefill_share):
        raise DFlashError(f"{path} lacks a drafter's result at some concurrency; run `dflash-train bench` again")
    return costs
