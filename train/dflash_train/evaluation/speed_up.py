"""Predicts the served speed-up from replayed acceptance and an engine's measured costs.

Without a drafter, a share p of the time goes to prefill and the rest to one step a token. With one, a step costs c
plain steps and yields A tokens, the acceptance length:

    speed-up = 1 / (p + (1 - p) * c / A)

`bench` measures p for each concurrency, and c for some shapes and numbers of speculative tokens. It writes them
to the costs file, which is defined here and which `eval`, `report` and `export` read.
"""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
import xxhash
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import to_json
from dflash_shared.store.layout import TargetInfo
from dflash_shared.terminal import note
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.dspark import DSpark
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.evaluation.scores import DocumentScore, tokens_per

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
        token_table = (config.vocab_size, config.rank)  # of which a pass reads only a few tokens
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
    """One way to decode, at one concurrency. The manual explains the keys."""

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
    """The costs file. It names no path, file or argument of the engine, since it may be published with a drafter."""

    format_version: int = COSTS_VERSION
    engine: str
    engine_version: str
    model: str  # what the engine loaded: its Hub id, or a description without its path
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
        served = [each for each in self.results if each.concurrency == concurrency and each.method != UNTRAINED]
        return max((each for each in served if each.shape or not ours), key=lambda each: each.speed_up)

    @property
    def setup(self) -> str:
        """What was timed, in words."""
        drafter = f" and a drafter in {self.drafter_dtype}" if self.drafter_dtype else ""
        return f"{self.model}{drafter}, in {self.engine} {self.engine_version}, on a machine with {self.machine}"

    def require_target(self, target: TargetInfo) -> None:
        if self.target_shape != target.shape:
            raise DFlashError(f"--costs are for {self.model}, not {target.model}; run `bench` for this target")


def target_weights(target: TargetInfo) -> int:
    """Estimate how many weights one pass of the target multiplies by, as if it were a dense transformer."""
    layer = target.width * (3 * target.width + 3 * (target.intermediate_size or 3 * target.width))
    return target.num_layers * layer + target.vocab_size * target.width


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Identify an export by two of its tensors: `fc`, which every step of training changes, and any `d2t`."""
    tensors = [weights[name] for name in ("fc.weight", "encoder.fc.weight", "d2t") if name in weights]
    return xxhash.xxh3_64_hexdigest(b"".join(each.view(torch.uint8).numpy().tobytes() for each in tensors))


def _place(path: Path | str) -> tuple[Location, str]:
    """Split the path of a file, which may be on S3, into its folder and its name."""
    folder, name = os.path.split(path)
    return Location(folder or "."), name


def require_writable(path: Path | str) -> None:
    folder, name = _place(path)
    if folder.folder and (Path(path).is_dir() or not os.access(folder.folder, os.W_OK | os.X_OK)):
        raise DFlashError(f"{path} cannot be written; give a file in an existing folder as --out")
    earlier = folder.read(name)
    if earlier and b'"prefill_share"' not in earlier:
        raise DFlashError(f"{path} exists and is not a costs file; choose another --out")


def write_costs(path: Path | str, costs: Costs) -> None:
    """Write the file. One that is there may have taken hours to measure, so it is kept under another name."""
    folder, name = _place(path)
    if earlier := folder.read(name):
        kept = f"{name.removesuffix('.json')}-{xxhash.xxh32_hexdigest(earlier)}.json"
        folder.write(kept, earlier)
        note(f"kept the earlier {name} as {kept}")
    folder.write(name, (to_json(costs.model_dump(), indent=2) + "\n").encode())
    note(f"wrote {path}")


def read_costs(path: Path | str) -> Costs:
    folder, name = _place(path)
    content = folder.read(name)
    if content is None:
        raise DFlashError(f"there is no file {path}; give the costs file that `dflash-train bench` wrote")
    try:
        values = json.loads(content)
        require_version(values["format_version"], COSTS_VERSION, path)
        costs = Costs.model_validate(values)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise DFlashError(f"{path} is not a costs file; give one as `dflash-train bench` wrote it") from None
    concurrencies = {result.concurrency for result in costs.results if result.shape and result.speculative_tokens}
    if not concurrencies or concurrencies != set(costs.prefill_share):
        raise DFlashError(f"{path} lacks a drafter's result at some concurrency; run `dflash-train bench` again")
    return costs


def step_cost(costs: Costs, shape: Shape, speculative_tokens: int, concurrency: int) -> float:
    """Interpolate c over the number of tokens, and then over the drafter's weights."""
    by_weights: dict[int, dict[int, float]] = defaultdict(dict)
    for result in costs.results:
        if result.shape and result.speculative_tokens and result.concurrency == concurrency:
            by_weights[result.shape.weights_for(speculative_tokens)][result.speculative_tokens] = result.step_cost

    sizes = sorted(by_weights)
    by_size = []
    for size in sizes:
        counts, measured = zip(*sorted(by_weights[size].items()), strict=True)
        cost = np.interp(speculative_tokens, counts, measured)
        # Past the longest draft that was timed, each token costs what the earlier ones did on average.
        by_size.append(cost + max(cost - 1, 0) * max(speculative_tokens / counts[-1] - 1, 0))
    # Outside the shapes that were timed, a step's time follows the weights of the target and the drafter together.
    weights = shape.weights_for(speculative_tokens)
    nearest = np.clip(weights, sizes[0], sizes[-1])
    scale = (costs.target_weights + weights) / (costs.target_weights + nearest)
    return float(np.interp(nearest, sizes, by_size) * scale)


def tokens_and_time(speculative_tokens: int, cost: float, share: float, document: DocumentScore) -> tuple[int, float]:
    """Return a document's tokens and its time, in units of a plain token's. `cost` and `share` are c and p."""
    steps = document.steps_by_draft_length[speculative_tokens]
    return document.tokens, share * document.tokens + (1 - share) * cost * steps


def predictions(documents: Sequence[DocumentScore], costs: Costs, shape: Shape, concurrency: int) -> list[dict]:
    """Predict for each number of speculative tokens that all the documents were replayed with."""
    predicted = []
    tokens = sum(each.tokens for each in documents)
    share = costs.prefill_share[concurrency]
    for length in sorted(set.intersection(*(set(each.steps_by_draft_length) for each in documents))):
        cost = step_cost(costs, shape, length, concurrency)
        speed_up = tokens_per(documents, [tokens_and_time(length, cost, share, each) for each in documents], floor=0.0)
        predicted.append(
            {
                "speculative_tokens": length,
                "concurrency": concurrency,
                "acceptance_length": tokens / sum(each.steps_by_draft_length[length] for each in documents),
                "step_cost": cost,
                "speed_up": speed_up.value,
                "interval": speed_up.ratio_bounds,
            }
        )
    return predicted


def assumptions(costs: Costs) -> list[str]:
    """Say what the predictions rest on, beyond what was measured."""
    timed = sorted({result.speculative_tokens for result in costs.results if result.shape})
    return [
        f"it is served as it was for `bench`: {costs.setup}",
        f"decoding is greedy, with prompts of about {costs.prompt_tokens:,} tokens and answers of "
        f"{costs.answer_tokens:,}",
        f"other numbers of speculative tokens cost in line with those that were timed: {', '.join(map(str, timed))}",
        "a drafter of a shape or kind that was not timed costs what its number of weights suggests",
    ]
