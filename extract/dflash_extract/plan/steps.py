"""The three steps of extraction. Each ends in a commit, so a killed run never repeats a step that it finished.

1. **Tokenise** needs the data and the tokenizer. It writes the token ids, loss masks and indexes.
2. **Calibrate** runs the target on a sample. It writes the statistics, the codec's tables, the embedding and LM head.
3. **Shards** runs the target on everything. It writes the hidden states and the teacher, and commits each shard.

`--plan-only` stops after the first. Later steps read the tokens from the store, so a worker needs none of the user's
files. A step that is committed only checks its files and restores the damaged ones, so starting, resuming and repairing
are the same calls.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from dflash_extract.calibrate.coding import appended_tables, fit, measure, stored_tables, surviving_tables
from dflash_extract.calibrate.sample import computed_by, sample_of
from dflash_extract.checkpoint.info import target_info
from dflash_extract.engines.batching import default_batch_tokens
from dflash_extract.engines.runner import Runner
from dflash_extract.engines.startup import note_other_kernels, open_target, require_same_rounding, require_same_states
from dflash_extract.inputs.sources import local_paths
from dflash_extract.plan import earlier_formats
from dflash_extract.plan.destination import Destination, find_destination, tokenizer_hash
from dflash_extract.plan.plan import Plan, make_plan, package_versions
from dflash_extract.plan.request import Request
from dflash_extract.write import sizing, writer
from dflash_extract.write.arrays import File, manifest_file, skeleton, table_files
from dflash_shared.errors import AccessError, DFlashError, accessing
from dflash_shared.storage.lease import store_lock
from dflash_shared.storage.local import make_subfolder, restrict
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.layout import Manifest, Shard
from dflash_shared.store.part import Part, open_part
from dflash_shared.store.records import PLANNED_FILE, Record
from dflash_shared.terminal import note

# Among the files that the plan's record lists, those of the second step.
_NEEDS_TARGET = re.compile(r"target/|codec/|statistics/(mean|std)/|(train|val)/(hidden|teacher|final_hidden)")


@dataclass(frozen=True)
class Remaining:
    """The shards that a tokenised and calibrated part still lacks."""

    part: Part
    part_number: int
    shards: list[Shard]
    load_target: Callable[[], Runner]  # loads the weights at most once, so calibration's copy is used again


@contextmanager
def prepared(request: Request) -> Iterator[Remaining | None]:
    """Run the three steps under the store's lock. The block writes the shards; `--plan-only` yields None."""
    with _locked_destination(request) as destination:
        if request.settings.plan_only:
            if not records.committed(destination.location):
                _tokenise(request, destination)
            yield None
            return

        record = _tokenise(request, destination)

        load_target = cache(partial(_load_target, request, destination))
        part = _calibrate(request, destination, record, load_target)

        shards = writer.missing_shards(part.location, part.manifest, recheck=request.settings.recheck)
        if shards:
            sizing.require_room_for_shards(request.store, part, shards)
        else:
            note(f"{part.location} has all its shards already")
        yield Remaining(part, destination.number, shards, load_target)
        writer.finish(part.location, part.manifest)


@contextmanager
def _locked_destination(request: Request) -> Iterator[Destination]:
    """Take the store's lock, and make the part's folder as private as the data."""
    find_destination(request)  # its refusals must come before the lock, which is itself a write
    with store_lock(request.store):
        destination = find_destination(request)  # again, since another writer may have come before the lock
        folder = destination.location.folder
        try:
            if folder:
                with accessing("write", folder):
                    make_subfolder(folder)
                restrict(folder, local_paths(request.files), is_folder=True)
            yield destination
        finally:
            if folder and destination.number:
                with suppress(OSError):  # left empty by a refused append, a private folder would lock the readers out
                    folder.rmdir()
                    folder.parent.rmdir()


def _tokenise(request: Request, destination: Destination) -> Record:
    """The first step. Return the record that lists its files."""
    files = _token_files(request, destination)
    record = destination.record
    if record is None:
        return writer.commit_tokens(destination.location, files, tokenizer_hash(request.pretrained))
    if request.settings.recheck:
        keys = [key for key in record["files"] if not _NEEDS_TARGET.match(key)]
        writer.repair(destination.location, record, keys, files)
    return record


def _token_files(request: Request, destination: Destination) -> Iterator[File]:
    """Yield the first step's files, the manifest first, and only once the data and the disk have passed every check."""
    with make_plan(request, destination) as plan:
        if destination.record:  # a repair, in which the checksums choose among the files
            yield from plan.files()
            for split, documents in plan.documents.items():
                for table in earlier_formats.document_tables(documents):
                    yield from table_files(f"{split}/documents", table)
            return
        if records.committed(destination.location):
            yield from _surviving_files(request, destination, plan)
        else:
            size = sizing.fixed_bytes(plan.manifest) + sizing.data_bytes(plan.manifest, plan.documents)
            sizing.require_room(request.store, size)
            yield layout.NODE, manifest_file(plan.manifest)
        yield from plan.files()


def _surviving_files(request: Request, destination: Destination, plan: Plan) -> Iterator[File]:
    """For a part that has shards and has lost its plan's record: check that `plan` fits them, and yield what stays."""
    part, begun = destination.location, destination.begun
    if begun and earlier_formats.is_earlier(begun):
        earlier_formats.require_same_places(destination.intact_indexes(), plan.documents, part)
        kept = [f"{split}/documents/{key}" for split in layout.SPLITS for key in part.keys(f"{split}/documents/")]
        yield from ((key, part.read(key) or b"") for key in (layout.NODE, *kept))
        return
    target = plan.manifest.target.model_copy(update={"fingerprint": request.pretrained.fingerprint})
    part_id = plan.manifest.model_copy(update={"target": target}).identified().id
    if begun and begun.id != part_id:
        raise DFlashError(f"{request.data_name} no longer gives the tokens in {part}; extract anew")
    if writer.surviving_id(part) not in (None, part_id):
        raise writer.not_reproduced(part, records.record_key(records.PLAN))
    yield layout.NODE, manifest_file(begun or plan.manifest)


def _calibrate(request: Request, destination: Destination, record: Record, load_target: Callable[[], Runner]) -> Part:
    """The second step. Return the part, whose plan is now committed."""
    part = destination.location
    files = _target_files(request, destination, record, load_target)
    if record.get("record") != records.PLAN:
        writer.commit_plan(part, files, destination.previous, written=record["files"])
    elif request.settings.recheck:
        writer.repair(part, record, filter(_NEEDS_TARGET.match, record["files"]), files)
    if part.read(PLANNED_FILE) is not None:  # a store that is intact is not written to
        part.delete(PLANNED_FILE)
    return open_part(request.store, destination.number)


def _target_files(
    request: Request, destination: Destination, record: Record, load_target: Callable[[], Runner]
) -> Iterator[File]:
    """Yield the second step's files, the manifest first, and only once the target has passed every check."""
    manifest = layout.parse_manifest(record["manifest"].encode(), destination.location)
    tokenised = Part(destination.location, stored=layout.StoredManifest(manifest, record["files"]))
    with _undoing_new_part_on_error(destination):
        target = load_target()
        if manifest.id:  # a repair, which must keep the versions and kernels that it records
            content = record["manifest"].encode()
        else:
            manifest = _with_weights(manifest, request, target)
            content = manifest_file(manifest)
        tables = _fitted_tables(request, destination, manifest, tokenised, target)
        if not destination.earlier:
            tables |= _embedding_and_head(manifest, target)
    yield layout.NODE, content
    yield from (file for file in skeleton(manifest) if file[0] != layout.NODE)
    for name, table in tables.items():
        yield from table_files(name, layout.to_stored(table))


@contextmanager
def _undoing_new_part_on_error(destination: Destination) -> Iterator[None]:
    """If the target is refused, delete the tokens that this command wrote, since the fix may be another setting."""
    try:
        yield
    except Exception as error:
        part = destination.location
        if destination.is_vacant and not isinstance(error, AccessError):
            part.delete(PLANNED_FILE)
            for name in (*layout.SPLITS, "statistics"):
                if part.folder:
                    shutil.rmtree(part.folder / name, ignore_errors=True)
                for key in part.keys(f"{name}/"):
                    part.delete(f"{name}/{key}")
            part.delete(layout.NODE)
        raise


def _load_target(request: Request, destination: Destination) -> Runner:
    """Load the target, check it against what the store holds so far, and tell the user how it runs."""
    target = open_target(request.pretrained, request.layers, request.devices[0], request.settings)
    for message in target.remarks:
        note(message)
    if first := destination.earlier[0].manifest if destination.earlier else destination.begun:
        require_same_rounding(target, first, request.store)
    if destination.begun:
        note_other_kernels(target, destination.begun, destination.location)
    elif destination.earlier:
        require_same_states(target, destination.earlier[0], request.settings.max_length)
    return target


def _with_weights(manifest: Manifest, request: Request, target: Runner) -> Manifest:
    """Add all that depends on the weights or on the machine that runs them, and so give the part its id."""
    stop_ids = manifest.target.stop_token_ids
    facts = {
        "target": target_info(request.pretrained, stop_ids, target.dtype, target.embedding, target.head),
        "target_config": request.pretrained.config_values,
        "versions": package_versions(),
        "kernels": target.kernels,
    }
    return manifest.model_copy(update=facts).identified()


def _fitted_tables(
    request: Request, destination: Destination, manifest: Manifest, tokenised: Part, target: Runner
) -> dict[str, Tensor]:
    """Run the target on a sample, for the states' statistics and the codec's tables."""
    part = destination.location
    sample = sample_of(tokenised, manifest)
    batch_tokens = default_batch_tokens(target.device.type)
    source = partial(computed_by, target, min(batch_tokens, request.settings.batch_tokens or batch_tokens))
    if destination.previous:
        return appended_tables(manifest, sample, source, destination.previous, part, target.device)
    statistics = measure(manifest, sample, source)
    tables = {"statistics/mean": statistics.mean, "statistics/std": statistics.std}
    if destination.coding.codec_id == codecs.JOINT:
        return tables | surviving_tables(part, manifest)
    return tables | stored_tables(fit(manifest, statistics, target.device))


def _embedding_and_head(manifest: Manifest, target: Runner) -> dict[str, Tensor]:
    """Return the embedding and the LM head, so that training needs no copy of the target."""
    weights = {"target/embedding": target.embedding.weight}
    if not manifest.target.tied_head:
        weights["target/head"] = target.head.weight
    if target.head.bias is not None:
        weights["target/head_bias"] = target.head.bias
    for name, weight in weights.items():
        weight = weight.detach().cpu()
        # A bfloat16 checkpoint that runs in float32 on a CPU is stored at its original size.
        is_exact = torch.equal(weight.bfloat16().to(weight.dtype), weight)
        weights[name] = weight.bfloat16() if is_exact else weight
    return weights
