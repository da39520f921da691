"""`dflash-extract verify`: every file against its record, and optionally a sample against the target."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from dflash_extract.settings import ModelSettings, VerifySettings
from dflash_extract.store.damage import bad_files, bad_shards, whole_record
from dflash_extract.target import fp8
from dflash_extract.target.forward import States, Target, Tuning
from dflash_extract.target.placement import worker_devices
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.devices import enough_memory
from dflash_shared.storage.location import Location
from dflash_shared.store import layout, records
from dflash_shared.store.reader import Document, Store, open_store

# What rounding in another precision, or on another device, can account for.
_STATE_SLACK, _TEACHER_SLACK = 0.05, 0.3  # a share of a state's length, and nats
_FP8_SLACK = 4  # times as much, for a store whose target rounded its activations to 8 bits


def verify(path: str, settings: VerifySettings) -> dict[str, Any]:
    problems = [problem for part in layout.part_locations(Location(path)) for problem in _file_problems(part)]
    compared = 0
    store = None if problems else open_store(path)  # which checks that the parts belong together
    if store and settings.model:
        members = store.document_ids("all")
        sample = [members[n] for n in np.linspace(0, len(members) - 1, min(settings.sample, len(members)), dtype=int)]
        with enough_memory("free the device or choose another --device"):
            problems, compared = list(_content_problems(store, sample, _target(store, settings))), len(sample)
    return {"ok": not problems, "problems": problems, "documents_recomputed": compared}


def _file_problems(part: Location) -> Iterator[dict[str, Any]]:
    def problem(record: str, files: list[str]) -> dict[str, Any]:
        return {"record": record, "files": [f"{part}/{key}" for key in files], "cause": "missing or damaged"}

    bad_plan, content = bad_files(part, records.PLAN), part.read(layout.NODE)
    if not whole_record(part, records.PLAN) and content is None:
        layout.read_manifest(part)  # there is no store, and this says so
    if bad_plan:
        yield problem(records.PLAN, bad_plan)
    if content is None or layout.NODE in bad_plan:
        shards = {name: bad_files(part, name) for name in sorted(records.committed(part) - {records.PLAN})}
    else:
        manifest = layout.parse_manifest(content, part)
        shards = {records.shard_record(*shard): files for shard, files in bad_shards(part, manifest).items()}
        shards[records.COMPLETE] = bad_files(part, records.COMPLETE, manifest.id)
    yield from (problem(name, files) for name, files in shards.items() if files)


def _target(store: Store, settings: VerifySettings) -> Target:
    made = store.manifest.target
    revision = made.revision if settings.model == made.model else None
    model = ModelSettings(model=str(settings.model), revision=revision, trust_remote_code=settings.trust_remote_code)
    pretrained = PretrainedTarget(model, store.manifest.settings["dtype"])
    pretrained.require_target_of(store.manifest, store.path)
    devices = worker_devices(settings.device, pretrained.weight_bytes)[0]
    plainest = Tuning(pack=False, compile=False, fp8=False)  # so that it checks the tuned paths too
    return Target(pretrained, store.layers, devices, plainest)


def _content_problems(store: Store, sample: list[tuple[str, int]], target: Target) -> Iterator[dict[str, Any]]:
    for split, index in sample:
        part, entry = store.locate(split, index)
        document, name = (
            store.read(split, index, store.layers, store.manifest.teacher_arrays()),
            part.manifest.name_of(entry),
        )
        fresh = target.run(document.tokens, name)
        leeway = _FP8_SLACK if part.manifest.kernels.get("fp8") == fp8.AS_PUBLISHED else 1
        if wrong := list(_differences(document, fresh, target, store.layers, leeway)):
            shard = int(entry["start"]) // part.manifest.shard_rows
            yield {
                "record": records.shard_record(split, shard),
                "files": [f"{part.location}/{layout.shard_key(f'{split}/{array}', shard, 2)}" for array in wrong],
                "cause": f"not what the target gives for {name}",
            }


def _differences(document: Document, fresh: States, target: Target, layers: list[int], leeway: int) -> Iterator[str]:
    """The arrays that are further from the target's output than their rounding explains."""
    state_slack, teacher_slack = leeway * _STATE_SLACK, leeway * _TEACHER_SLACK
    hidden, codec = fresh.hidden.float().cpu(), document.codec
    allowed = 1.5 * _relative_error(codec.decode(codec.encode(hidden)), hidden) + state_slack
    for layer, within in zip(layers, _relative_error(document.hidden, hidden) <= allowed, strict=True):
        if not within:
            yield layout.hidden_array(layer)
    rows = document.loss_mask[1:].nonzero()[: target.head.chunk_rows, 0]
    if not len(rows):
        return
    final = fresh.final[rows]
    if document.teacher_ids is not None and document.teacher_logprobs is not None:
        expected = target.head(final).log_softmax(1).cpu().gather(1, document.teacher_ids[rows].long())
        stored = document.teacher_logprobs[rows, :-1].float()
        gap = (stored.softmax(1) * (stored - expected).abs()).sum(1).mean()
        if not gap <= teacher_slack:
            yield from layout.TEACHER
    if document.final_hidden is not None and not _relative_error(document.final_hidden[rows], final) <= state_slack:
        yield from layout.FINAL_HIDDEN


def _relative_error(stored: Tensor, fresh: Tensor) -> Tensor:
    """A mean over tokens, so that one huge token cannot hide the others."""
    fresh = fresh.float().cpu()
    return ((stored.float() - fresh).norm(dim=-1) / fresh.norm(dim=-1).clamp(min=1e-12)).mean(0)
