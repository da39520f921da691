"""The three steps of extraction. Each ends in a commit, so a killed run never repeats a step that it finished.

1. **Tokenise** needs the data and the tokenizer. It writes the token ids, loss masks and indexes.
2. **Calibrate** runs the target on a sample. It writes the statistics, the codec's tables, the embedding and LM head.
3. **Shards** runs the target on everything. It writes the hidden states and the teacher, and commits each shard.

A step's *commit record* lists its files and their checksums. The first two steps' files together are the *plan*.

`--plan-only` stops after the first. Later steps read the tokens from the store, so a worker needs none of the user's
files. A step that is committed only checks its files and restores the damaged ones, so starting, resuming and repairing
are the same calls.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import filterfalse

import torch
from torch import Tensor

from dflash_extract.calibrate.coding import appended_tables, fit, measure, stored_tables
from dflash_extract.calibrate.sample import computed_by, sample_of
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.runner import Runner
from dflash_extract.engines.startup import compare_kernels, open_target, require_same_states
from dflash_extract.images import pending
from dflash_extract.inputs.sources import local_paths
from dflash_extract.plan.plan import make_plan, package_versions
from dflash_extract.plan.request import Destination, Request, tokenizer_hash
from dflash_extract.write import writer
from dflash_extract.write.arrays import File, data_bytes, fixed_bytes, manifest_file, skeleton, table_files
from dflash_shared.errors import AccessError, DFlashError, accessing
from dflash_shared.storage.lease import store_lock
from dflash_shared.storage.permissions import make_subfolder, restrict
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.part import Part, open_part
from dflash_shared.store.records import PLANNED_FILE, Record
from dflash_shared.terminal import note
from dflash_shared.upgrade.stores import require_current_format

# Among the files that the plan's record lists, those of the second step.
_NEEDS_TARGET = re.compile(r"target/|codec/|statistics/(mean|std)/|(train|val)/(hidden|teacher|final_hidden)")


class Extraction:
    """The steps of one part of a store. They share one copy of the target, which is loaded only if it is needed."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.destination = Destination(request)  # its refusals must come before the lock, which is itself a write
        self._target: Runner | None = None

    def run(self, write_shards: Callable[[], None]) -> None:
        """Run the three steps under the store's lock. `write_shards` is the third."""
        with store_lock(self.request.store):
            self.destination = Destination(self.request)  # again, since another writer may have come before the lock
            self._location = part = self.destination.location
            try:
                if part.folder:  # it is made as private as the data
                    with accessing("write", part.folder):
                        make_subfolder(part.folder)
                    restrict(part.folder, local_paths(self.request.files), is_folder=True)
                if self.request.settings.plan_only:
                    if not records.committed(part):
                        self.tokenise()
                    return

                self.calibrate(self.tokenise())
                if self.shards:
                    write_shards()
                writer.delete_below(part, pending.FOLDER)
                writer.finish(part, self.part.manifest)
            finally:
                if part.folder and self.destination.earlier:
                    with suppress(OSError):  # left empty by a refused append, a private folder would lock readers out
                        part.folder.rmdir()
                        part.folder.parent.rmdir()

    def tokenise(self) -> Record:
        """The first step. Return the commit record that lists its files, which the plan's record will replace."""
        part, record = self._location, self.destination.record
        files = self._token_files()
        if record is None:
            manifest = writer.write_manifest(part, files).decode()
            stamps = writer.write_files(part, files)
            record = {"manifest": manifest, "tokenizer": tokenizer_hash(self.request.pretrained), "files": stamps}
            part.write(PLANNED_FILE, records.seal(record))
        elif self.request.settings.recheck:
            writer.repair(part, record, filterfalse(_NEEDS_TARGET.match, record["files"]), files)
        return record

    def calibrate(self, record: Record) -> None:
        """The second step. It commits the plan, and sets `part` and the `shards` that the third step is to write."""
        manifest = layout.parse_manifest(record["manifest"].encode(), self._location)
        self._tokenised = Part(self._location, stored=layout.StoredManifest(manifest, record["files"]))
        files = self._target_files(record)
        if record.get("record") != records.PLAN:
            writer.commit_plan(self._location, files, self.destination.previous, written=record["files"])
        elif self.request.settings.recheck:
            writer.repair(self._location, record, filter(_NEEDS_TARGET.match, record["files"]), files)
        if self._location.read(PLANNED_FILE) is not None:  # a store that is intact is not written to
            self._location.delete(PLANNED_FILE)

        self.part = open_part(self.request.store, len(self.destination.earlier))
        self.shards = writer.missing_shards(self._location, self.part.manifest, recheck=self.request.settings.recheck)
        if self.shards:
            writer.require_room_for_shards(self.request.store, self.part, self.shards)
            self._prepare_for_images()
        else:
            note(f"{self._location} has all its shards already")
        if self.part.manifest.former_ids:
            note(f"what was removed from {self.request.store} stays out; to have it again, extract a new store")

    def load_target(self) -> Runner:
        """Load the target once, check it against what the store holds so far, and tell the user how it runs."""
        if self._target is None:
            request, destination = self.request, self.destination
            self._target = open_target(request.pretrained, request.layers, request.devices[0], request.settings)
            for warning in self._target.warnings:
                note(warning)
            if manifest := destination.begun or destination.first:
                compare_kernels(self._target, manifest, self._location if destination.begun else request.store)
            if not destination.begun and (filled := [part for part in destination.earlier if part.manifest.shards()]):
                require_same_states(self._target, filled[0], request.settings.max_length)
        return self._target

    def _prepare_for_images(self) -> None:
        """Ask for the vision tower, and copy the images from the data again if any is gone, as in a repair."""
        if not self._tokenised.manifest.has_images:
            return
        self.request.pretrained.load_with_vision_tower()
        if pending.lacks_any(self._tokenised):
            with make_plan(self.request, self.destination) as plan:
                plan.copy_images(self._location)
            if pending.lacks_any(self._tokenised):
                problem = f"{self.request.data_name} no longer has all the images that {self._location} needs"
                raise DFlashError(f"{problem}; restore them, or check --image-root and --fetch-images")

    def _token_files(self) -> Iterator[File]:
        """Yield the first step's files, the manifest first, once the data and the disk have passed every check."""
        part, begun = self._location, self.destination.begun
        require_current_format(begun, part)
        with make_plan(self.request, self.destination) as plan:
            if self.destination.record:  # a repair, which has the manifest already
                yield from plan.files()
                return

            if records.committed(part):  # it has shards and has lost its plan's record, so this plan must fit them
                target = plan.manifest.target.model_copy(update={"fingerprint": self.request.pretrained.fingerprint})
                part_id = plan.manifest.model_copy(update={"target": target}).identified().id
                if begun and begun.id != part_id:
                    raise DFlashError(f"{self.request.data_name} no longer gives the tokens in {part}; extract anew")
                writer.require_id(part, part_id)
            else:
                size = fixed_bytes(plan.manifest) + data_bytes(plan.manifest, plan.documents)
                writer.require_room(self.request.store, size)
            yield layout.NODE, manifest_file(begun or plan.manifest)
            yield from plan.files()
            plan.copy_images(part)

    def _target_files(self, record: Record) -> Iterator[File]:
        """Yield the second step's files, the manifest first, once the target has passed every check."""
        part, previous = self._location, self.destination.previous
        require_current_format(self.destination.begun, part)
        if self.destination.coding.codec_id == codecs.JOINT and (not previous or part.read(records.CODEC_GROUP)):
            raise DFlashError(
                f"{part} has a damaged plan, and --codec joint is no longer fitted; "
                "restore the files that `verify` lists from a copy, or repeat the `convert` that made it"
            )
        content = record["manifest"].encode()
        manifest = self._tokenised.manifest
        try:
            self._prepare_for_images()
            target = self.load_target()
            if not manifest.id:  # else it is a repair, which must keep the versions and kernels that it records
                manifest = _with_weights(manifest, self.request.pretrained, target)
                content = manifest_file(manifest)

            sample = sample_of(self._tokenised, manifest)
            source = partial(computed_by, target, self.request.settings.batch_tokens, part)
            if previous:
                tables = appended_tables(manifest, sample, source, previous, part, target.device)
            else:
                statistics = measure(manifest, sample, source)
                tables = {"statistics/mean": statistics.mean, "statistics/std": statistics.std}
                tables |= stored_tables(fit(manifest, statistics, target.device))
                tables |= _embedding_and_lm_head(manifest, target)
        except Exception as error:
            # If the target is refused, the fix may be another setting, which this command's tokens would rule out.
            if self.destination.is_vacant and not isinstance(error, AccessError):
                part.delete(PLANNED_FILE)
                for folder in (pending.FOLDER, *layout.SPLITS, "statistics"):
                    writer.delete_below(part, folder)
                part.delete(layout.NODE)
            raise
        yield layout.NODE, content
        yield from (file for file in skeleton(manifest) if file[0] != layout.NODE)
        for name, table in tables.items():
            yield from table_files(name, layout.to_stored(table))


def _with_weights(manifest: Manifest, pretrained: PretrainedTarget, target: Runner) -> Manifest:
    """Add all that depends on the weights or on the machine that runs them, and so give the part its id."""
    embedding, lm_head = target.embedding, target.lm_head
    from_weights = {
        "fingerprint": pretrained.fingerprint,
        "dtype": str(target.dtype).removeprefix("torch."),
        "width": embedding.weight.shape[1],
        "embedding_scale": embedding.scale,
        "logit_scale": lm_head.scale,
        "logit_cap": lm_head.cap,
        "tied_head": torch.equal(lm_head.weight.cpu(), embedding.weight.cpu()),
        "head_bias": lm_head.bias is not None,
    }
    from_config = pretrained.provisional_info(manifest.target.stop_token_ids).model_dump()
    facts = {
        "target": layout.TargetInfo.model_validate(from_config | from_weights),
        "target_config": pretrained.config_values,
        "versions": package_versions(),
        "kernels": target.kernels,
    }
    return manifest.model_copy(update=facts).identified()


def _embedding_and_lm_head(manifest: Manifest, target: Runner) -> dict[str, Tensor]:
    """Return the embedding and the LM head, so that training needs no copy of the target."""
    weights = {"target/embedding": target.embedding.weight}
    if not manifest.target.tied_head:
        weights["target/head"] = target.lm_head.weight
    if target.lm_head.bias is not None:
        weights["target/head_bias"] = target.lm_head.bias
    for name, weight in weights.items():
        weight = weight.detach().cpu()
        # A bfloat16 checkpoint that runs in float32 on a CPU is stored at its original size.
        is_exact = torch.equal(weight.bfloat16().to(weight.dtype), weight)
        weights[name] = weight.bfloat16() if is_exact else weight
    return weights
