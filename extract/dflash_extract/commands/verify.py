"""`dflash-extract verify`: check every file against its commit record, and with `--model` a sample against the target.

Checksums find files that changed after they were written. Only running the target finds files that were written wrong.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch

from dflash_extract.engines.batching import Batch
from dflash_extract.engines.runner import AS_PUBLISHED, Runner, relative_errors, require_finite
from dflash_extract.images.keys import stored_tokens
from dflash_extract.settings import ExtractSettings, VerifySettings
from dflash_extract.write.writer import bad_files, bad_shards, intact_record
from dflash_shared.devices import enough_memory
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store import codecs, layout, records
from dflash_shared.store.reader import Store, open_store

PLACEHOLDERS = "image, video or audio placeholder tokens without their input"
# What rounding in another precision, or on another device, can account for.
_STATE_TOLERANCE = 0.05  # as a share of a state's length
_TEACHER_TOLERANCE = 0.3  # in nats
_FP8_LEEWAY = 4  # times as much, where quantised weights ran as they are, which may round activations
_CODEC_LEEWAY = 1.5  # stored states may also be off by this many times the codec's error on fresh ones

Problem = dict[str, Any]  # the bad `files` of one commit `record`, and their `cause`


def verify(path: str, settings: VerifySettings) -> dict[str, Any]:
    """Return the facts that `--json` prints. The sample is recomputed only if every file is intact."""
    records.require_no_removal(location := Location.of_store(path))
    problems = [problem for part in layout.part_locations(location) for problem in _file_problems(part)]
    recomputed = 0
    if not problems:
        store = open_store(location.path)  # this checks that the parts belong together
        if settings.model:
            with enough_memory("free the device or choose another --device"):
                problems, recomputed = _target_problems(store, settings)
    return {"ok": not problems, "problems": problems, "documents_recomputed": recomputed}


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
        bad_by_record[records.COMPLETE] = bad_files(part, records.COMPLETE, [manifest.id])

    for record, keys in bad_by_record.items():
        if keys:
            yield {"record": record, "files": [f"{part}/{key}" for key in keys], "cause": "missing or damaged"}


def _target_problems(store: Store, settings: VerifySettings) -> tuple[list[Problem], int]:
    """Compare the store with `--model`. Return the problems, and how many documents were recomputed."""
    # These import transformers, which takes longer than checking a small store's files.
    from dflash_extract.checkpoint.pretrained import PretrainedTarget, placeholder_tokens
    from dflash_extract.edit.matching import find_images
    from dflash_extract.engines.startup import engine_devices, open_target
    from dflash_extract.engines.vllm.runner import checked_engine_args

    manifest = store.manifest
    engine = settings.engine or manifest.settings["engine"]
    checked_engine_args(engine, settings.engine_args)
    ids = store.document_ids("all")
    sample = [ids[each] for each in np.linspace(0, len(ids) - 1, min(settings.sample, len(ids)), dtype=int)]

    # Running the target untuned makes this a check of the tuned paths that wrote the store.
    # Anybody can add a revision to a model on the Hub, so a store must not choose the one whose code runs.
    has_revision = settings.model == manifest.target.model and not settings.trust_remote_code
    untuned = ExtractSettings.model_construct(
        model=str(settings.model),
        revision=manifest.target.revision if has_revision else None,
        trust_remote_code=settings.trust_remote_code,
        engine_args=settings.engine_args,
        max_length=max(int(store.index(split)["length"][index]) for split, index in sample),
        batch_tokens=2048,  # small, so that any vLLM that could make the store fits
        compile=False,
        pack=False,
    )
    pretrained = PretrainedTarget(untuned, manifest.settings["dtype"], engine)
    pretrained.require_target_of(manifest, store.path)

    # Recomputing a document with placeholders would repeat the fault, so the token counts are searched for them.
    problems: list[Problem] = []
    for part in store.parts:
        counts = part.tensor("statistics/token_counts")
        tokens = placeholder_tokens(pretrained)
        with_input = pretrained.image_token_id if part.manifest.has_images else None
        if held := [f"{key} {token}" for token, key in tokens.items() if counts[token] and token != with_input]:
            cause = f"{PLACEHOLDERS} ({', '.join(held)})"
            problems.append({"record": records.PLAN, "files": [str(part.location)], "cause": cause})
    if problems:
        return problems, 0

    # Each part may have settings of its own for the processor, and vLLM takes those when it starts.
    devices = engine_devices(pretrained, settings.device, None, settings.gpus_per_worker)[0]
    recomputed = 0
    for kwargs, group in groupby(sample, lambda each: store.locate(*each)[0].manifest.settings.get("processor_kwargs")):
        untuned = untuned.model_copy(update={"processor_kwargs": kwargs})
        pretrained = PretrainedTarget(untuned, manifest.settings["dtype"], engine)
        if manifest.has_images:
            pretrained.load_with_vision_tower()
        found, images = find_images(store, list(group), pretrained, settings)
        target = open_target(pretrained, store.layers, devices, untuned)
        problems += [problem for split, index in found for problem in _recompute(store, split, index, target, images)]
        recomputed += len(found)
        del target  # before the next is loaded
    return problems, recomputed


def _recompute(store: Store, split: str, index: int, target: Runner, images: dict[int, bytes]) -> Iterator[Problem]:
    """Report a document's arrays that are further from the target's output than the codec and rounding explain."""
    part, index_in_part = store.locate(split, index)
    entry = store.index(split)[index]
    name = store.manifest.name_of(entry)
    document = store.read(split, index, store.layers, store.manifest.teacher_arrays())
    tokens = torch.from_numpy(stored_tokens(part, split, index_in_part))
    fresh = Batch([np.arange(len(tokens))]).with_images(target, tokens, images.__getitem__).run(target, tokens)
    require_finite(fresh.is_finite(), name)
    leeway = _FP8_LEEWAY if AS_PUBLISHED in (*part.manifest.kernels.values(), *target.kernels.values()) else 1

    hidden = fresh.hidden.float().cpu()
    codec_error = relative_errors(document.codec.decode(document.codec.encode(hidden)), hidden).mean(0)  # [layers]
    allowed = _CODEC_LEEWAY * codec_error + leeway * _STATE_TOLERANCE
    is_close = relative_errors(document.hidden, hidden).mean(0) <= allowed  # false for NaN too
    wrong = [layout.hidden_array(layer) for layer, close in zip(store.layers, is_close, strict=True) if not close]
    if wrong and store.manifest.splits[split].codec == codecs.PRINCIPAL:
        wrong = [layout.JOINT_ARRAY]

    # The teacher is compared on one chunk of tokens, to bound the logits.
    positions = document.loss_mask[1:].nonzero()[: target.lm_head.chunk_tokens, 0]
    final = fresh.final[positions]
    if len(positions) and document.teacher_ids is not None and document.teacher_logprobs is not None:
        expected = target.lm_head(final).log_softmax(1).cpu().gather(1, document.teacher_ids[positions].long())
        stored = document.teacher_logprobs[positions, :-1].float()  # without the tail
        gap = (stored.softmax(1) * (stored - expected).abs()).sum(1).mean()  # likely tokens count most
        if not gap <= leeway * _TEACHER_TOLERANCE:
            wrong += layout.TEACHER
    if len(positions) and document.final_hidden is not None:
        error = relative_errors(document.final_hidden[positions], final).mean()
        if not error <= leeway * _STATE_TOLERANCE:
            wrong += layout.FINAL_HIDDEN

    if wrong:
        shard = int(entry["start"]) // part.manifest.shard_rows
        yield {
            "record": records.shard_record(split, shard),
            "files": [f"{part.location}/{split}/{layout.shard_key(array, shard, 2)}" for array in wrong],
            "cause": f"not what the target gives for {name}",
        }
