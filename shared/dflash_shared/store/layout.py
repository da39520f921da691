"""Format version 1: the manifest, and the name of everything in a store. docs/format.md specifies it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.storage.location import Location
from dflash_shared.store import codecs, records

FORMAT_VERSION = 1
NODE = "zarr.json"
MANIFEST_KEY = "dflash"  # among the root group's attributes
SPLITS = ("train", "val")

# A split's arrays, besides the states. The planned ones are written before the target runs.
PLANNED = ("tokens", "loss_mask")
TEACHER = ("teacher_ids", "teacher_logprobs")
FINAL_HIDDEN = ("final_hidden",)
JOINT_ARRAY = "hidden/joint"

# The columns of `{split}/documents`. `start` counts rows of the split's arrays, and `hash` is of the tokens.
DOCUMENT = np.dtype([(name, "<i8") for name in ("start", "length", "supervised", "anchors", "source", "line", "hash")])

Shard = tuple[str, int]  # a split, and a number within it


class TargetInfo(BaseModel):
    """What a drafter needs to know of its target, and what identifies the target."""

    model: str
    revision: str | None
    fingerprint: str
    model_type: str
    dtype: str
    num_layers: int
    width: int
    vocab_size: int
    intermediate_size: int | None
    max_positions: int | None
    rope_theta: float | None
    bos_token_id: int | None
    stop_token_ids: list[int]
    spare_token_ids: list[int]
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    tied_head: bool
    head_bias: bool


class Source(BaseModel):
    """Where documents came from. `sampling` is how `generate` made their answers, if it did."""

    file: str
    unit: str = "line"  # what a document's `line` counts: lines, or rows in a file that has none
    sha256: str
    sampling: dict[str, Any] | None

    def name_of(self, document: np.void) -> str:
        return f"{self.file} {self.unit} {document['line']}"


class SplitInfo(BaseModel):
    documents: int
    tokens: int
    supervised_tokens: int
    shards: int
    codec: str


class Manifest(BaseModel):
    """Of one part: the first extraction, or one that was appended."""

    format_version: int = FORMAT_VERSION
    id: str = ""
    previous_id: str | None = None  # of the part that this one was appended to
    target: TargetInfo
    target_config: dict[str, Any] = {}
    layers: list[int]
    top_k: int
    final_hidden: bool
    joint_components: int = 0  # of the joint codec
    shard_rows: int
    splits: dict[str, SplitInfo]
    sources: list[Source]
    data_sha256: str | None = None  # of all the sources; if absent, the first one's
    rows: dict[str, Any] = {}  # how many were read, and how many were left out or changed, by cause
    documents_sha256: str  # of the tokens and masks
    chat_template: str | None
    template_date: str | None = None  # the day that the template printed, if it prints one
    settings: dict[str, Any]
    versions: dict[str, str]
    kernels: dict[str, str] = {}  # what computed the states

    def attributes(self) -> dict[str, Any]:
        """As it is stored. One from before `kernels` was recorded must give the same bytes again, to be repaired."""
        return self.model_dump(exclude=None if self.kernels else {"kernels"})

    def identified(self) -> Self:
        """With its id, which leaves out the states: their rounding differs between devices."""
        facts = [self.documents_sha256, self.target.fingerprint, self.settings, *filter(None, [self.previous_id])]
        identity = json.dumps(facts, sort_keys=True)
        return self.model_copy(update={"id": hashlib.sha256(identity.encode()).hexdigest()[:32]})

    def shards(self) -> list[Shard]:
        return [(split, shard) for split in SPLITS for shard in range(self.splits[split].shards)]

    def name_of(self, document: np.void) -> str:
        return self.sources[document["source"]].name_of(document)

    def state_arrays(self, split: str, layers: Sequence[int]) -> list[str]:
        """Those that must be read to decode these layers."""
        return [*map(hidden_array, layers), *([JOINT_ARRAY] if self.splits[split].codec == codecs.JOINT else [])]

    def teacher_arrays(self) -> tuple[str, ...]:
        return (TEACHER if self.top_k else ()) + (FINAL_HIDDEN if self.final_hidden else ())


def read_manifest(part: Location) -> tuple[Manifest, records.Stamps | None]:
    """The manifest, and the files of the plan if that is committed."""
    content, plan = part.read(NODE), records.read_record(part, records.PLAN)
    if plan and (content is None or records.stamp(content) != plan["files"][NODE]):
        raise records.Damage(part, NODE)
    if content is None:
        raise DFlashError(f"there is no store at {part}; make one with `dflash-extract run`")
    return parse_manifest(content, part), plan["files"] if plan else None


def parse_manifest(content: bytes, part: Location) -> Manifest:
    try:
        attributes = json.loads(content)["attributes"][MANIFEST_KEY]
        require_version(attributes["format_version"], FORMAT_VERSION, part)
        return Manifest.model_validate(attributes)
    except (ValueError, LookupError, TypeError):
        raise DFlashError(
            f"{part}/{NODE} is not a store's manifest; give a folder that `dflash-extract run` wrote"
        ) from None


def joined(store: Location, manifests: Sequence[Manifest]) -> Manifest:
    """A store's parts as one. Its id is that of the last."""
    for number, (before, after) in enumerate(pairwise(manifests), 1):
        if after.previous_id != before.id:
            raise DFlashError(
                f"{part_location(store, number)} was appended to other data than now comes before it; "
                "delete it and any later part, and append their data again"
            )
    counted = ("documents", "tokens", "supervised_tokens", "shards")
    splits = {
        split: info.model_copy(update={n: sum(getattr(each.splits[split], n) for each in manifests) for n in counted})
        for split, info in manifests[0].splits.items()
    }
    sources = [source for each in manifests for source in each.sources]
    return manifests[0].model_copy(update={"id": manifests[-1].id, "splits": splits, "sources": sources})


def part_location(store: Location, number: int) -> Location:
    return store / f"appended/{number}" if number else store


def part_locations(store: Location) -> Iterator[Location]:
    """The store itself, whether or not it exists, and then each part whose appending has begun."""

    def begun(number: int) -> bool:
        return any(part_location(store, number).read(key) for key in (NODE, records.record_key(records.PLAN)))

    yield store
    for number in count(1):
        if not begun(number) and not begun(number + 1):  # one that was deleted must not hide the rest
            return
        yield part_location(store, number)


def hidden_array(layer: int) -> str:
    return f"hidden/{layer}"


def shard_key(array: str, shard: int, rank: int) -> str:
    return f"{array}/c/{shard}" + "/0" * (rank - 1)


def shard_members(starts: np.ndarray, shard: int, shard_rows: int) -> slice:
    return slice(*np.searchsorted(starts, [shard * shard_rows, (shard + 1) * shard_rows]))


def to_stored(tensor: torch.Tensor) -> np.ndarray:
    """Zarr has no bfloat16, so in a store uint16 always means its bits."""
    tensor = tensor.cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def from_stored(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
