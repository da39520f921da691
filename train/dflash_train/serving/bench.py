"""`dflash-train bench`: chooses the prompts and the ways to decode, has them timed, and says what to serve."""

import os
import platform
import re
import shlex
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from dflash_shared.drafter_files import RUN_FILE, drafter_folder, published_keys
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_shared.storage.retry import in_threads
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import Store, open_planned
from dflash_shared.terminal import note
from dflash_train.drafter.config import DrafterConfig
from dflash_train.evaluation.evaluate import require_draft_length, warn_if_other_target, warn_if_trained_on
from dflash_train.evaluation.replay import Replayed, replayable, with_trained_on
from dflash_train.evaluation.speed_up import (
    COSTS_FILE,
    MTP,
    NGRAM,
    UNTRAINED,
    Costs,
    Result,
    Shape,
    file_place,
    target_weights,
    weights_digest,
    write_costs,
)
from dflash_train.export.card import public_name, update_card
from dflash_train.export.engines import DraftVocab, why_drafter_is_unfit, why_target_is_unlisted
from dflash_train.export.export import CARD, export, is_export
from dflash_train.run.checkpoints import is_not_optimizer
from dflash_train.serving.engines import Engine, Request, find_engine
from dflash_train.serving.measure import PLAIN, Setup, measure
from dflash_train.serving.model_files import checked_dtype, default_config, file_type, require_gguf, write_untrained
from dflash_train.settings import BenchSettings, ExportSettings
from dflash_train.weights.foreign import read_weights
from dflash_train.weights.loading import SavedDrafter, load_drafter, own_tables, require_target_shape

_USEFUL_TOKENS = (1, 2, 3, 4, 5, 7, 11, 15)  # one token more matters less in a long draft
_NGRAM_TOKENS = 3
_MTP_TOKENS = (1, 3)
_MTP_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")
_ONLY_UNTRAINED = ("block_size", "num_draft_layers", "draft_vocab")
_ONLY_TRAINED = ("speculative_tokens", "engine_drafter")
_EXPORT = "drafter"  # what the advice calls the export of a run


@dataclass(frozen=True)
class _Subject:
    """The drafter that is timed, or the untrained ones."""

    engine: Engine
    setups: list[Setup]
    digest: str | None = None
    dtype: str | None = None
    served_path: str = ""  # in the command that is advised, since a setup's own path may be temporary
    first_step: str = ""  # a command that makes that path


def bench(drafter: str | None, settings: BenchSettings) -> dict[str, Any]:
    """Write the costs file, bring the card of an export up to date, and return the object that `--json` prints."""
    for name in settings.model_fields_set.intersection(_ONLY_UNTRAINED if drafter else _ONLY_TRAINED):
        raise DFlashError(f"{flag(name)} has no effect {'with' if drafter else 'without'} a drafter; leave it out")
    store = open_planned(settings.store)
    target = store.manifest.target
    is_local = drafter is not None and os.path.isdir(drafter)
    out = settings.out or Path(str(drafter) if is_local else "") / COSTS_FILE
    _require_writable(out)
    counts = {concurrency: max(settings.prompts, 2 * concurrency) for concurrency in settings.concurrency}
    documents = {concurrency: _held_out(store, count, drafter) for concurrency, count in counts.items()}
    workloads = {each: _requests(store, documents[each], counts[each], settings.max_new_tokens) for each in counts}

    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="dflash-bench-")))
        if drafter:
            folder = held.enter_context(drafter_folder(drafter, is_not_optimizer))
            saved = load_drafter(folder)
            warn_if_trained_on(drafter, with_trained_on(documents[max(documents)], store, saved.history))
            subject = _trained(drafter, folder, saved, store, settings, scratch)
            del saved  # the engine may need its memory
        else:
            subject = _untrained(store, settings, scratch)
        engine = subject.engine
        # Plain decoding is in the middle, so that no setup is timed long before or after it.
        middle = (len(subject.setups) + 1) // 2
        setups = [*subject.setups[:middle], PLAIN, *subject.setups[middle:], *_free_alternatives(store)]
        results, prefill_share = measure(engine, setups, workloads, settings, target.max_positions or 2**31)

    requests = workloads[max(workloads)]
    costs = Costs(
        engine=engine.name,
        engine_version=engine.version,
        model=_loaded_model(engine, target),
        machine=torch.cuda.get_device_name() if torch.cuda.is_available() else f"an {platform.machine()} CPU",
        target_shape=target.shape,
        target_weights=target_weights(target),
        drafter_dtype=subject.dtype,
        drafter_digest=subject.digest,
        prompt_tokens=round(fmean(len(request.prompt) for request in requests)),
        answer_tokens=round(fmean(request.max_tokens for request in requests)),
        prefill_share=prefill_share,
        results=results,
    )
    write_costs(out, costs)
    card = Path(str(drafter)) / CARD
    if is_local and is_export(card.parent) and card.is_file() and os.access(card.parent, os.W_OK):
        update_card(card, costs)

    best = [costs.best(concurrency) for concurrency in workloads]
    not_paying = [each for each in workloads if drafter and costs.best(each, ours=True).speed_up <= 1]
    return costs.model_dump() | {
        "best": [result.model_dump() | {"command": _command(result, subject)} for result in best],
        "stops_paying_at": min(not_paying, default=None),
    }


def _loaded_model(engine: Engine, target: TargetInfo) -> str:
    """Say what the engine loaded without naming a file or folder."""
    model = engine.model[0]
    if not os.path.exists(model) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        return model  # a Hub id
    name = public_name(target)
    dtype = file_type(model) if engine.name == "llama.cpp" else None
    return f"{name} in {dtype}" if dtype else name


def _require_writable(out: Path | str) -> None:
    """Fail now, and not after an hour of timing."""
    place, name = file_place(out)
    if place.folder and (Path(out).is_dir() or not os.access(place.folder, os.W_OK | os.X_OK)):
        raise DFlashError(f"{out} cannot be written; give a file in an existing folder as --out")
    earlier = place.read(name)
    if earlier and b'"prefill_share"' not in earlier:
        raise DFlashError(f"{out} exists and is not a costs file; choose another --out")


def _held_out(store: Store, count: int, drafter: str | None) -> list[Replayed]:
    """These are the documents of `eval --limit`. Nothing is trained on the others until there is a drafter."""
    documents = replayable(store, "val", count) or ([] if drafter else replayable(store, "train", count))
    if not documents:
        raise DFlashError(f"the store {store.path} has no held-out answer; give one extracted with --val-fraction")
    return documents


def _requests(store: Store, documents: list[Replayed], count: int, max_new_tokens: int) -> list[Request]:
    """Ask for the longest answer of each document. Too few documents are sent again, to keep up the concurrency."""

    def request(document: Replayed) -> Request:
        tokens, _ = store.tokens_and_mask(document.split, document.index)
        start, stop = max(document.answers[["begin", "end"]].tolist(), key=lambda span: span[1] - span[0])
        start = max(start, 1)  # a prompt cannot be empty
        return Request(tokens[:start].tolist(), min(stop - start, max_new_tokens))

    return list(islice(cycle(in_threads(request, documents)), count))


def _trained(
    name: str, folder: Path, saved: SavedDrafter, store: Store, settings: BenchSettings, scratch: Path
) -> _Subject:
    config = saved.drafter.config
    target = store.manifest.target
    require_target_shape(saved, store, name)
    warn_if_other_target(name, saved, store, own_tables(saved, store) if saved.foreign_keys else {})
    counts = settings.speculative_tokens or [*(n for n in _USEFUL_TOKENS if n < config.drafted), config.drafted]
    require_draft_length(counts[-1], config, name)
    shape = Shape.of(config, saved.draft_vocab_size(target))
    vocab = None
    if saved.vocabulary is not None:
        vocab = DraftVocab(shape.draft_vocab, "DSpark" in str(published_keys(folder).get("architectures")))
    _require_servable(name, config, store, settings, vocab)
    if settings.engine == "llama.cpp":
        require_gguf(settings.engine_drafter, "--engine-drafter", "the exported drafter")
    engine = find_engine(settings, target, config.drafter)

    served_path, first_step = settings.engine_drafter or name, ""
    if (folder / RUN_FILE).is_file():
        export(str(folder), ExportSettings(out=scratch), check_engines=False)
        folder = scratch
        if not settings.engine_drafter:
            served_path, first_step = _EXPORT, shlex.join(["dflash-train", "export", name, "--out", _EXPORT])
    path = settings.engine_drafter or str(folder.absolute())
    weights = read_weights(folder)
    dtype = checked_dtype(path, weights, name) if settings.engine == "llama.cpp" else None
    setups = [Setup(config.drafter, count, shape, path) for count in counts]
    return _Subject(engine, setups, weights_digest(weights), dtype, served_path, first_step)


def _untrained(store: Store, settings: BenchSettings, scratch: Path) -> _Subject:
    """One drafter of each depth serves every block size, since no weight depends on that."""
    target = store.manifest.target
    if settings.block_size[0] < 2 or (settings.draft_vocab or 0) >= target.vocab_size:
        raise DFlashError(
            f"--block-size must be at least 2, and --draft-vocab below {target.vocab_size:,}; change that"
        )
    if settings.num_draft_layers[-1] > target.num_layers:
        raise DFlashError(f"--num-draft-layers is more than the target's own {target.num_layers}; lower it")
    configs = [default_config(store, settings.block_size[-1], depth) for depth in settings.num_draft_layers]
    vocab = DraftVocab(settings.draft_vocab, settings.engine == "llama.cpp") if settings.draft_vocab else None
    _require_servable("a dflash drafter", configs[0], store, settings, vocab)
    engine = find_engine(settings, target, configs[0].drafter)
    setups = []
    for config in configs:
        path = scratch / f"depth-{len(config.windows)}"
        write_untrained(config, target, settings, path)
        shape = Shape.of(config, settings.draft_vocab or target.vocab_size)
        setups += [Setup(UNTRAINED, block_size - 1, shape, str(path)) for block_size in settings.block_size]
    return _Subject(engine, setups)


def _require_servable(
    name: str, config: DrafterConfig, store: Store, settings: BenchSettings, vocab: DraftVocab | None
) -> None:
    target = store.manifest.target
    if why := why_drafter_is_unfit(settings.engine, config, target, vocab):
        raise DFlashError(f"{settings.engine} would not serve {name}: {why}; choose another engine or export")
    if why := why_target_is_unlisted(settings.engine, config, target):
        note(f"warning: {settings.engine} may not start or may accept little: {why}")


def _free_alternatives(store: Store) -> list[Setup]:
    config = store.manifest.target_config
    config = config | (config.get("text_config") or {})
    has_mtp = any(config.get(key) for key in _MTP_KEYS)
    return [Setup(NGRAM, _NGRAM_TOKENS), *(Setup(MTP, count) for count in _MTP_TOKENS if has_mtp)]


def _command(best: Result, subject: _Subject) -> str:
    setup = Setup(best.method, best.speculative_tokens, best.shape, subject.served_path if best.shape else "")
    command = shlex.join(subject.engine.command(best.concurrency, setup.flags(subject.engine.name)))
    return f"{subject.first_step} && {command}" if best.shape and subject.first_step else command
