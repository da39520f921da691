"""`dflash-extract verify`: check every file against its commit record, and with `--model` a sample against the target.

Checksums find files that changed after they were written. Only running the target finds files that were written wrong.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from dflash_extract.checkpoint.info import placeholder_tokens
from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.runner import AS_PUBLISHED, EngineOptions, Runner, States, require_finite
from dflash_extract.engines.runner import EngineOptions as Tuning
from dflash_extract.engines.startup import engine_devices, require_engine_args
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_extract.engines.vllm.runner import VllmRunner
from dflash_extract.settings import ModelSettings, VerifySettings
from dflash_extract.write.writer import bad_files, bad_shards, intact_record
from dflash_shared.devices import enough_memory
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.layout import Manifest
from dflash_shared.store.reader import Document, Store, open_store
from dflash_shared.target_head import LMHead

PLACEHOLDERS = "image, video or audio placeholder tokens without their input"
# What rounding in another precision, or on another device, can account for.
_STATE_TOLERANCE = 0.05  # as a share of a state's length
_TEACHER_TOLERANCE = 0.3  # in nats
_FP8_LEEWAY = 4  # times as much, where quantised weights ran as they are, which may round activations
_CODEC_LEEWAY = 1.5  # stored states may also be off by this many times the codec's error on fresh ones
_VLLM_BATCH_TOKENS = 2048  # small, so that any engine that could make the store fits


Problem = dict[str, Any]  # the bad `files` of one commit `record`, and their `cause`


def verify(path: str, settings: VerifySettings) -> dict[str, Any]:
    """Return the facts that `--json` prints. The sample is recomputed only if every file is intact."""
    problems = [problem for part in layout.part_locations(Location(path)) for problem in _file_problems(part)]
    sample = []
    if not problems:
        store = open_store(path)  # this checks that the parts belong together
        if settings.model:
            pretrained = _target_of(store, settings)
            problems += _placeholder_problems(store, pretrained)
            if not problems:
                ids = store.document_ids("all")
                sample = [ids[each] for each in np.linspace(0, len(ids) - 1, min(settings.sample, len(ids)), dtype=int)]
                with enough_memory("free the device or choose another --device"):
                    problems += _content_problems(store, sample, _load_target(pretrained, store, sample, settings))
    return {"ok": not problems, "problems": problems, "documents_recomputed": len(sample)}


def _file_problems(part: Location) -> Iterator[Problem]:
    bad_plan_files = bad_files(part, records.PLAN)
    manifest_bytes = part.read(layout.NODE)
    if manifest_bytes is None and not intact_record(part, records.PLAN):
        layout.read_manifest(part)  # there is no store, and this raises the error that says so

    bad_by_record = {records.PLAN: bad_plan_files}
    if manifest_bytes is None or layout.NODE in bad_plan_files:
        # Without a manifest to list the shards, only the records that are there can be checked.
        for name in sorted(records.committed(part) - {records.PLAN}):
            bad_by_record[name] = bad_files(part, name)
    else:
        manifest = layout.parse_manifest(manifest_bytes, part)
        if not manifest.id:
            problem, advice = layout.why_unfinished(part, manifest)
            raise DFlashError(f"{problem}; before verifying, {advice}")
        for (split, shard), keys in bad_shards(part, manifest).items():
            bad_by_record[records.shard_record(split, shard)] = keys
        bad_by_record[records.COMPLETE] = bad_files(part, records.COMPLETE, manifest.id)

    for record, keys in bad_by_record.items():
        if keys:
            yield {"record": record, "files": [f"{part}/{key}" for key in keys], "cause": "missing or damaged"}


def _target_of(store: Store, settings: VerifySettings) -> PretrainedTarget:
    engine = settings.engine or store.manifest.settings["engine"]
    require_engine_args(engine, settings.engine_args)
    recorded = store.manifest.target
    revision = recorded.revision if settings.model == recorded.model else None
    model = ModelSettings(model=str(settings.model), revision=revision, trust_remote_code=settings.trust_remote_code)
    pretrained = PretrainedTarget(model, store.manifest.settings["dtype"], engine)
    pretrained.require_target_of(store.manifest, store.path)
    return pretrained


def _placeholder_problems(store: Store, pretrained: PretrainedTarget) -> Iterator[Problem]:
    """Recomputing such documents would repeat the fault, so the token counts of the entire store are searched."""
    placeholders = placeholder_tokens(pretrained)
    for part in store.parts:
        counts = part.tensor("statistics/token_counts")
        if held := [f"{key} {token}" for token, key in placeholders.items() if counts[token]]:
            cause = f"{PLACEHOLDERS} ({', '.join(held)})"
            yield {"record": records.PLAN, "files": [str(part.location)], "cause": cause}


def _load_target(
    pretrained: PretrainedTarget, store: Store, sample: list[tuple[str, int]], settings: VerifySettings
) -> Runner:
    devices = engine_devices(pretrained, settings.device, None, settings.gpus_per_worker)[0]
    # Running the target untuned makes this a check of the tuned paths that wrote the store.
    if pretrained.engine == "vllm":
        longest = max(int(store.index(split)["length"][index]) for split, index in sample)
        options = EngineOptions(longest, _VLLM_BATCH_TOKENS, compile=False, engine_args=settings.engine_args)
        return VllmRunner(pretrained, store.layers, devices, options)
    return TransformersRunner(pretrained, store.layers, devices, Tuning(pack=False, compile=False))


def _content_problems(store: Store, sample: list[tuple[str, int]], target: Runner) -> Iterator[Problem]:
    for split, index in sample:
        part, _ = store.locate(split, index)
        entry = store.index(split)[index]
        name = store.manifest.name_of(entry)
        document = store.read(split, index, store.layers, store.manifest.teacher_arrays())
        fresh = target.forward([document.tokens])
        require_finite(fresh.is_finite(), name)

        is_rounded = AS_PUBLISHED in (*part.manifest.kernels.values(), *target.kernels.values())
        leeway = _FP8_LEEWAY if is_rounded else 1
        wrong_arrays = [
            *_wrong_state_arrays(document, fresh, store.manifest, leeway),
            *_wrong_teacher_arrays(document, fresh, target.head, leeway),
        ]
        if wrong_arrays:
            shard = int(entry["start"]) // part.manifest.shard_rows
            yield {
                "record": records.shard_record(split, shard),
                "files": [f"{part.location}/{split}/{layout.shard_key(array, shard, 2)}" for array in wrong_arrays],
                "cause": f"not what the target gives for {name}",
            }


def _wrong_state_arrays(document: Document, fresh: States, manifest: Manifest, leeway: int) -> list[str]:
    """Name the arrays of the layers that are further from the fresh states than the codec and rounding explain."""
    hidden = fresh.hidden.float().cpu()
    round_trip = document.codec.decode(document.codec.encode(hidden))
    allowed = _CODEC_LEEWAY * _relative_error(round_trip, hidden) + leeway * _STATE_TOLERANCE  # [layers]
    is_close = _relative_error(document.hidden, hidden) <= allowed  # false for NaN too
    wrong_layers = [layer for layer, close in zip(manifest.layers, is_close, strict=True) if not close]
    if wrong_layers and manifest.splits[document.split].codec == codecs.PRINCIPAL:
        return [layout.JOINT_ARRAY]
    return [layout.hidden_array(layer) for layer in wrong_layers]


def _wrong_teacher_arrays(document: Document, fresh: States, head: LMHead, leeway: int) -> Iterator[str]:
    """Name the teacher's arrays that differ from the target's. One chunk of tokens is compared, to bound the logits."""
    positions = document.loss_mask[1:].nonzero()[: head.chunk_tokens, 0]
    if not len(positions):
        return
    final = fresh.final[positions]
    if document.teacher_ids is not None and document.teacher_logprobs is not None:
        expected = head(final).log_softmax(1).cpu().gather(1, document.teacher_ids[positions].long())
        stored = document.teacher_logprobs[positions, :-1].float()  # without the tail
        gap = (stored.softmax(1) * (stored - expected).abs()).sum(1).mean()  # likely tokens count most
        is_close = gap <= leeway * _TEACHER_TOLERANCE
        if not is_close:
            yield from layout.TEACHER
    if document.final_hidden is not None:
        is_close = _relative_error(document.final_hidden[positions], final) <= leeway * _STATE_TOLERANCE
        if not is_close:
            yield from layout.FINAL_HIDDEN


def _relative_error(stored: Tensor, fresh: Tensor) -> Tensor:
    """Average each token's own relative error, so that one huge token cannot hide the others."""
    fresh = fresh.float().cpu()
    return ((stored.float() - fresh).norm(dim=-1) / fresh.norm(dim=-1).clamp(min=1e-12)).mean(0)
