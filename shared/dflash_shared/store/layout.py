"""Defines the format: the manifest, and the name of everything in a store. docs/format.md specifies it in full.

A store is a Zarr v3 group:

    zarr.json            the manifest
    train/, val/         the splits: tables (`documents`, ...), and arrays that are indexed by token (`tokens`, ...)
    codec/, statistics/  tables that were fitted to a sample of the hidden states
    target/              the target's embedding and LM head
    commits/             the records that say which files count as written (see `records`)
    appended/N/          data that was added later, with its own manifest, splits and records
    pending_images/      only until the shards are written: the images that the target is to see
    removal/             only while `remove` runs: the files that are to replace those of the same name

The root and each `appended/N` are the store's *parts*. A split is cut into *shards* of `shard_rows` tokens, and each
array has one file for each shard. A document never crosses shards, so the end of a shard may be unused.

Equal prefixes have equal hidden states. So a document may share its first tokens with a *parent* in the same shard,
and then stores only the rest. Its column `borrowed` is the length of that shared prefix, and `lender` is the parent.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import count, pairwise
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat, JsonValue

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import to_json
from dflash_shared.store import codecs, records
from dflash_shared.store.quantiser import packed_columns
from dflash_shared.store.records import Count, require
from dflash_shared.store.sources import SourceCounts, stem
from dflash_shared.upgrade.stores import upgraded_manifest

FORMAT_VERSION = 3
NODE = "zarr.json"  # describes a Zarr group or array; the one at the root of a part holds its manifest
MANIFEST_KEY = "dflash"  # among the root group's attributes
SPLITS = ("train", "val")

# A split's arrays, besides the states. The planned ones belong to the plan, and the others to the shards.
PLANNED = ("tokens", "loss_mask")
TEACHER = ("teacher_ids", "teacher_logprobs")
FINAL_HIDDEN = ("final_hidden",)
JOINT_ARRAY = "hidden/joint"

# The columns of `{split}/documents`.
DOCUMENT = np.dtype(
    [
        ("start", "<i8"),  # the position of its first own token in the split's arrays
        ("length", "<i8"),  # in tokens
        ("supervised", "<i8"),  # how many of its tokens the loss mask selects
        ("anchors", "<i8"),  # how many of its positions can start a block
        ("source", "<i8"),  # an index into the manifest's `sources`
        ("line", "<i8"),  # where it stands in that source
        ("hash", "<i8"),  # of its tokens
        ("borrowed", "<i8"),  # the length of its shared prefix, which is less than its own
        ("lender", "<i8"),  # the index of its parent, which stores the last token of that prefix
        ("opening", "<i8"),  # a hash of its conversation as far as the first user turn; or else of its tokens
    ]
)

# The columns of `{split}/answers`, which is in the order of the documents. An answer is a run of supervised tokens.
ANSWER = np.dtype(
    [
        ("document", "<i8"),  # an index into `documents`
        ("begin", "<i8"),  # the position of its first token
        ("end", "<i8"),  # and the one after its last
        ("hash", "<i8"),  # of `begin` and all the document's tokens before `end`
    ]
)

# `{split}/images` has the same columns, for each image's first placeholder token, the position after its last, and the
# hash of its file. A split without images lacks that table.
IMAGE = ANSWER

# The columns of `train/copies`: documents that an `--append` found in the store already, under another source.
# They are an index into all parts' documents, and one into this part's sources.
COPY = np.dtype([("document", "<i8"), ("source", "<i8")])

Shard = tuple[str, int]  # a split, and a number within it
Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]  # it reaches commands, cards and the terminal
MAX_SHARDS = 1 << 20


class TargetInfo(BaseModel):
    """What a drafter needs to know of its target, and what identifies the target."""

    model: Name
    revision: Name | None
    fingerprint: Name
    model_type: Name
    architectures: list[str] = []  # see `engines.architectures_of`; may be unknown
    dtype: str
    num_layers: int = Field(ge=1, le=1 << 10)
    width: int = Field(ge=1, le=1 << 15)  # the hidden size
    vocab_size: int = Field(ge=1, le=1 << 22)
    intermediate_size: Count | None
    max_positions: Count | None
    rope_theta: Annotated[FiniteFloat, Field(ge=0)] | None
    bos_token_id: int | None
    stop_token_ids: list[int]
    spare_token_ids: list[Count]
    embedding_scale: FiniteFloat
    logit_scale: FiniteFloat
    logit_cap: FiniteFloat | None
    tied_head: bool
    head_bias: bool
    config_hash: str = ""  # see `config_hash`; may be unknown
    remote_code: bool = False  # it was loaded with code from its own repository
    base_model: Name | None = None  # set if `model` is a PEFT adapter: the Hub id or folder that it was merged into
    base_revision: Name | None = None
    tokenizer_size: int | None = None  # the rest of the vocabulary is padding
    vocabulary_hash: str = ""  # of the tokenizer's tokens, in the order of their ids; may be unknown

    @property
    def shape(self) -> tuple[int, int, int]:
        """The hidden size, the vocabulary size and the number of layers."""
        return self.width, self.vocab_size, self.num_layers

    def has_weights(self, fingerprint: str) -> bool | None:
        """Compare fingerprints, or return None if either is that of a `--plan-only` store, which has none yet."""
        return self.fingerprint == fingerprint if self.fingerprint and fingerprint else None


def relevant_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a target's `config.json` that may change its states, as JSON holds them."""
    ignored = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
    values = json.loads(to_json(config))
    return {key: value for key, value in values.items() if key not in ignored and value is not None}


def config_hash(config: dict[str, Any]) -> str:
    return _json_hash(relevant_config(config))


def _json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Source(BaseModel):
    """A data file that documents came from. It has an entry for each source whose records it holds."""

    file: str
    unit: str = "line"  # what a document's `line` counts: lines, or records in a file that has none
    sha256: str
    sampling: dict[str, Any] | None  # how `generate` made the answers, if it did
    commit: str | None = None  # of the Hub dataset that the file belongs to
    name: str | None = None  # see `source_name`
    given_name: str | None = None  # the NAME of its `--data NAME=PATH`
    image_root: str | None = None  # the `--image-root` that it was read with

    @property
    def source_name(self) -> str:
        """The name by which the user chooses these documents."""
        return self.name or stem(self.file)

    def name_of(self, document: np.void) -> str:
        return f"{self.file} {self.unit} {document['line']}"


class SplitInfo(BaseModel):
    """The size of a split, and the id of the codec of its states."""

    documents: Count
    tokens: Count
    supervised_tokens: Count
    shards: int = Field(ge=0, le=MAX_SHARDS)
    codec: str
    stored_tokens: Count = Field(default_factory=lambda split: split["tokens"])  # a shared prefix counts once
    images: Count = 0  # one that several documents hold counts in each
    image_tokens: Count = 0
    removed_shards: list[int] = []  # the numbers below `shards` that `remove` has left without files

    def shard_numbers(self) -> list[int]:
        return sorted(set(range(self.shards)).difference(self.removed_shards))


class Rendering(BaseModel):
    """All that decides which tokens a conversation gets, besides the tokenizer."""

    chat_template: str | None
    template_date: str | None
    options: dict[str, Any] | None  # `--chat-template-kwargs`
    max_length: Count
    processor_kwargs: dict[str, Any] | None = None


class Manifest(BaseModel):
    """Describes one part of a store: the shape of its arrays, and what they were made from."""

    format_version: int = FORMAT_VERSION
    id: str = ""  # set by `identified`
    previous_id: str | None = None  # of the part that this one was appended to
    former_ids: list[str] = []  # those that it had before each `remove`, which its older shards' records still bear
    target: TargetInfo
    target_config: dict[str, Any] = {}
    layers: list[Count]  # the anchor layers; id i is the output of zero-based layer i
    top_k: Count  # how many of the target's likeliest next tokens the teacher keeps
    final_hidden: bool  # whether the LM head's input is stored
    joint_components: Count = 0  # the columns of the codec's basis, if it has one
    principal_bytes: Count = 0  # a token's states, with `--bits`
    shard_rows: int = Field(ge=1, le=1 << 30, multiple_of=64)  # the tokens that a shard has room for
    splits: dict[str, SplitInfo]
    sources: list[Source]
    source_counts: SourceCounts = {}  # optional, since it follows from `documents`
    data_sha256: str | None = None  # of all the sources; if absent, the first one's
    rows: dict[str, Any] = {}  # how many records were read, and how many were left out or changed, by cause
    documents_sha256: str  # of the tokens, masks, openings and sources' names
    chat_template: str | None
    template_date: str | None = None  # the day that the template printed, if it prints one
    earlier_renderings: list[Rendering] = []  # of the stores that were its `--data`
    settings: dict[str, Any]
    versions: dict[str, str]
    kernels: dict[str, str] = {}  # what computed the states

    def identified(self) -> Self:
        """Return a copy that has its id, a hash of the documents, their sources, the target and the settings.

        The states are left out of it, because their rounding differs between devices.
        """
        names = [source.source_name for source in self.sources]
        target = [self.target.fingerprint, self.target.config_hash]
        facts = [self.documents_sha256, names, target, self.settings, self.previous_id]
        return self.model_copy(update={"id": _json_hash(facts)})

    @property
    def ids(self) -> tuple[str, ...]:
        return *self.former_ids, self.id

    def renderings(self) -> list[Rendering]:
        """Return each way in which its documents may have been tokenised."""
        own = self.model_dump(include={"chat_template", "template_date"})
        own |= {"options": self.settings.get("chat_template_kwargs"), "max_length": self.settings["max_length"]}
        return [Rendering(**own, processor_kwargs=self.settings.get("processor_kwargs")), *self.earlier_renderings]

    @property
    def has_images(self) -> bool:
        return any(split.images for split in self.splits.values())

    def shards(self) -> list[Shard]:
        return [(split, number) for split in SPLITS for number in self.splits[split].shard_numbers()]

    def name_of(self, document: np.void) -> str:
        """Name a document as a user would look for it, such as `chats.jsonl line 812`."""
        return self.sources[document["source"]].name_of(document)

    def state_arrays(self, split: str, layers: Sequence[int]) -> list[str]:
        """Return the names of the arrays that must be read to decode these layers."""
        if self.splits[split].codec == codecs.PRINCIPAL:
            return [JOINT_ARRAY]
        joint = [JOINT_ARRAY] if self.splits[split].codec == codecs.JOINT else []
        return [hidden_array(layer) for layer in layers] + joint

    def teacher_arrays(self) -> tuple[str, ...]:
        """Return the names of the optional arrays, which hold the target's own predictions, that this part has."""
        return (TEACHER if self.top_k else ()) + (FINAL_HIDDEN if self.final_hidden else ())


class _FreeForm(BaseModel, extra="allow", strict=True):
    """The types of what readers take from the manifest's free-form tables, at any depth. JSON's depth is limited."""

    __pydantic_extra__: dict[str, JsonValue]
    text_config: "_FreeForm | None" = None
    llm_config: "_FreeForm | None" = None
    architectures: list[str] | None = None
    bits: Annotated[float, Field(gt=0, le=16)] | None = None
    rounded_before: list[str] = []
    unusable: dict[str, Count] = {}
    remarks: dict[str, Count] = {}
    empty_sources: list[str] = []


class StoredManifest(NamedTuple):
    manifest: Manifest
    plan_stamps: records.Stamps | None  # the files that the plan's record lists; None until it is committed


def read_manifest(part: Location) -> StoredManifest:
    """Read a part's manifest. Once the plan is committed, the manifest must be the one that its record lists."""
    plan = records.read_record(part, records.PLAN)  # first, since a writer may commit it between the two reads
    stamps = plan["files"] if plan else None
    content = records.read_checked(part, NODE, stamps) if stamps else part.read(NODE)
    if content is None:
        raise DFlashError(f"there is no store at {part}; make one with `dflash-extract run`")
    return StoredManifest(parse_manifest(content, part), stamps)


def why_unfinished(part: Location, manifest: Manifest) -> tuple[str, str]:
    """Return what is wrong with a part that has no `complete` record, and the advice that finishes it."""
    if not manifest.id:
        advice = "repeat its `dflash-extract run`, without --plan-only if it had it"
        return f"{part} is only planned (tokenised)", advice
    return f"{part} is unfinished (it has no {records.record_key(records.COMPLETE)})", records.REPEAT_COMMAND


def parse_manifest(content: bytes, part: Location) -> Manifest:
    """Take the manifest out of the content of a part's `zarr.json`, and check it. `part` is only named in errors."""
    try:
        attributes = json.loads(content)["attributes"][MANIFEST_KEY]
        require_version(attributes["format_version"], FORMAT_VERSION, part)
        manifest = Manifest.model_validate(upgraded_manifest(attributes, config_hash))
        target, layers = manifest.target, manifest.layers
        samplings = [source.sampling for source in manifest.sources]
        for table in (manifest.settings, manifest.rows, manifest.target_config, *samplings):
            _FreeForm.model_validate(table or {})
        for name, kind in {"dtype": str, "engine": str, "shard_tokens": int}.items():
            require(isinstance(manifest.settings[name], kind))
        require(*(date.fromisoformat(way.template_date) for way in manifest.renderings() if way.template_date))
        require(set(manifest.splits) == set(SPLITS), len(set(layers)) == len(layers), max(layers) < target.num_layers)
        require(manifest.top_k <= target.vocab_size, max(target.spare_token_ids, default=0) < target.vocab_size)
        require(max(manifest.joint_components, manifest.principal_bytes) <= len(layers) * target.width)
        require((target.intermediate_size or 0) <= max(1 << 15, 16 * target.width))  # it becomes the drafter's
        return manifest
    except records.MALFORMED:
        raise DFlashError(
            f"{part}/{NODE} is not a store's manifest; give a folder that `dflash-extract run` wrote"
        ) from None


def joined(store: Location, manifests: Sequence[Manifest]) -> Manifest:
    """Merge the manifests of a store's parts into one that describes them all. Its id is that of the last part."""
    for number, (before, after) in enumerate(pairwise(manifests), 1):
        formats = [(each.target.shape, [split_arrays(each, split) for split in SPLITS]) for each in (before, after)]
        if after.previous_id != before.id or formats[0] != formats[1]:
            raise DFlashError(
                f"{part_location(store, number)} was appended to other data than now comes before it; "
                "delete it and any later part, and append their data again"
            )
    splits = {}
    for split, first in manifests[0].splits.items():
        infos = [manifest.splits[split] for manifest in manifests]
        names = ("documents", "tokens", "supervised_tokens", "stored_tokens", "images", "image_tokens")
        counts = {name: sum(getattr(info, name) for info in infos) for name in names}
        counts["shards"] = sum(len(info.shard_numbers()) for info in infos)
        if counts["shards"] > MAX_SHARDS:
            raise DFlashError(f"{store} has over {MAX_SHARDS:,} shards; extract it with a larger --shard-tokens")
        splits[split] = first.model_copy(update=counts | {"removed_shards": []})
    sources = [source for manifest in manifests for source in manifest.sources]
    latest = manifests[-1].model_dump(include={"id", "format_version"})
    return manifests[0].model_copy(update=latest | {"splits": splits, "sources": sources})


def part_location(store: Location, number: int) -> Location:
    return store / f"appended/{number}" if number else store


def part_locations(store: Location) -> Iterator[Location]:
    """Yield the store itself, whether or not it exists, and then each part whose appending has begun."""

    def begun(number: int) -> bool:
        part = part_location(store, number)
        return any(part.read(key) for key in (NODE, records.record_key(records.PLAN)))

    is_edited = records.has_unfinished_removal(store)
    yield StagedPart(store, 0) if is_edited else store
    for number in count(1):
        # Look one part ahead, so that a part that was deleted is reported, and does not hide the rest.
        if not begun(number) and not begun(number + 1):
            return
        yield StagedPart(store, number) if is_edited else part_location(store, number)


class StagedPart(Location):
    """A part as a removal leaves it, even before all of the files in `removal/` have been moved into place."""

    def __init__(self, store: Location, number: int) -> None:
        super().__init__(part_location(store, number).path, store.before_write)
        self.staged = part_location(store / records.REMOVAL, number)

    def read(self, key: str) -> bytes | None:
        return self.staged.read(key) or super().read(key)


class TokenFormat(NamedTuple):
    """What one token takes up in an array."""

    shape: tuple[int, ...]  # empty for a single number
    dtype: str


def split_arrays(manifest: Manifest, split: str) -> dict[str, TokenFormat]:
    """Return a split's arrays that are indexed by token, by name."""
    hidden_size = manifest.target.width
    codec_id = manifest.splits[split].codec
    codecs.require_known(codec_id)
    joint_bytes = manifest.principal_bytes or packed_columns(manifest.joint_components, values_per_byte=2)
    formats = {
        "tokens": TokenFormat((), "int32"),
        "loss_mask": TokenFormat((), "bool"),
        JOINT_ARRAY: TokenFormat((joint_bytes,), "uint8"),
        "teacher_ids": TokenFormat((manifest.top_k,), "int32"),
        "teacher_logprobs": TokenFormat((manifest.top_k + 1,), "float16"),
        "final_hidden": TokenFormat((hidden_size,), "uint16"),
    }
    if codec_id != codecs.PRINCIPAL:
        state = TokenFormat((hidden_size,), "uint16")
        if codec_id != codecs.EXACT:
            state = TokenFormat((packed_columns(hidden_size, int(codecs.VALUES_PER_BYTE[codec_id])),), "uint8")
        formats |= {hidden_array(layer): state for layer in manifest.layers}
    names = (*PLANNED, *manifest.state_arrays(split, manifest.layers), *manifest.teacher_arrays())
    return {name: formats[name] for name in names}


def hidden_array(layer: int) -> str:
    return f"hidden/{layer}"


def shard_key(array: str, shard: int, rank: int) -> str:
    """Return the key of one shard's file. Zarr numbers it along each of the array's `rank` dimensions."""
    return f"{array}/c/{shard}" + "/0" * (rank - 1)


def to_stored(tensor: torch.Tensor) -> np.ndarray:
    """Convert a tensor for writing. Zarr has no bfloat16, so in a store uint16 always means the bits of one."""
    tensor = tensor.cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.numpy()


def from_stored(array: np.ndarray) -> torch.Tensor:
    """Undo `to_stored`, without a copy."""
    tensor = torch.from_numpy(array)
    if tensor.dtype == torch.uint16:
        tensor = tensor.view(torch.bfloat16)
    return tensor
