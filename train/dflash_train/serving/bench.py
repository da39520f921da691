"""`dflash-train bench`: times each way to decode against decoding without a drafter, and says what to serve.

An engine fixes its drafter at its start, and a GPU holds one engine at a time. So every setup starts the engine anew in
each round. Rounds run forwards and backwards in turn, so that a machine's drift falls on all setups alike.
"""

import os
import platform
import shlex
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from dflash_shared.drafter_files import RUN_FILE, drafter_folder, published_keys
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_shared.storage.retry import in_threads
from dflash_shared.store.reader import Store, open_planned
from dflash_shared.terminal import note, progress
from dflash_train.drafter.config import DrafterConfig
from dflash_train.evaluation import speed_up
from dflash_train.evaluation.evaluate import require_can_draft, warn_if_other_target, warn_if_trained_on
from dflash_train.evaluation.replay import Replayed, replayable, spread, with_trained_on
from dflash_train.evaluation.scores import contributions, estimate
from dflash_train.evaluation.speed_up import COSTS_FILE, MTP, NGRAM, NO_DRAFTER, UNTRAINED, Costs, Result, Shape
from dflash_train.export.card import update_card
from dflash_train.export.engines import DraftVocab, drafting_flags, why_drafter_is_unfit, why_release_lacks_it
from dflash_train.export.export import export, is_export
from dflash_train.run.checkpoints import is_not_optimizer
from dflash_train.run.resolve import layer_sizes
from dflash_train.serving.engines import Engine, EngineFailure, Request, Timing
from dflash_train.serving.model_files import checked_dtype, public_model_name, require_gguf, write_untrained
from dflash_train.settings import BenchSettings, ExportSettings, TrainSettings
from dflash_train.weights.loading import load_drafter, own_tables, require_target_shape
from dflash_train.weights.published import read_weights

_USEFUL_TOKENS = (1, 2, 3, 4, 5, 7, 11, 15)  # one token more matters less in a long draft
_MTP_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")  # in the config of a target that drafts for itself
_ONLY_UNTRAINED = ("block_size", "num_draft_layers", "draft_vocab")
_ONLY_TRAINED = ("speculative_tokens", "engine_drafter")
_WARM_UP_TOKENS = 16
_MOST_PREFILL = 0.99  # of the time; noise could make it seem more than all


class Setup(NamedTuple):
    """One way to decode: a method and its number of speculative tokens."""

    method: str  # as in the costs file
    speculative_tokens: int = 0
    shape: Shape | None = None  # of one of our drafters
    path: str = ""  # from which the engine loads that

    def flags(self, engine: str) -> list[str]:
        method = self.shape.kind if self.shape else self.method
        return drafting_flags(engine, method, self.speculative_tokens, self.path)

    def __str__(self) -> str:
        if self.method == NO_DRAFTER:
            return "without a drafter"
        depth = f" of depth {self.shape.num_draft_layers}" if self.shape and self.method == UNTRAINED else ""
        return f"with {self.method}{depth} at {self.speculative_tokens} speculative tokens"


PLAIN = Setup(NO_DRAFTER)


def bench(drafter: str | None, settings: BenchSettings) -> dict[str, Any]:
    """Write the costs file, bring the card of an export up to date, and return the object that `--json` prints."""
    for name in settings.model_fields_set.intersection(_ONLY_UNTRAINED if drafter else _ONLY_TRAINED):
        raise DFlashError(f"{flag(name)} has no effect {'with' if drafter else 'without'} a drafter; leave it out")
    store = open_planned(settings.store)
    target = store.manifest.target
    local_folder = Path(drafter) if drafter and os.path.isdir(drafter) else None
    out = settings.out or (local_folder or Path()) / COSTS_FILE
    speed_up.require_writable(out)  # now, and not after an hour of timing
    workloads, documents = _workloads(store, settings, may_use_train=not drafter)

    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="dflash-bench-")))
        is_run, digest, dtype = False, None, None
        if drafter:
            folder = held.enter_context(drafter_folder(drafter, is_not_optimizer))
            engine, setups = _trained(drafter, folder, store, documents, settings)
            if is_run := (folder / RUN_FILE).is_file():
                export(str(folder), ExportSettings(out=scratch), check_engines=False)
                folder = scratch
            path = settings.engine_drafter or str(folder.absolute())
            setups = [setup._replace(path=path) for setup in setups]
            weights = read_weights(folder)
            digest = speed_up.weights_digest(weights)
            dtype = checked_dtype(path, weights, drafter) if engine.name == "llama.cpp" else None
            del weights  # the engine may need their memory
        else:
            engine, setups = _untrained(store, settings, scratch)

        # Plain decoding is in the middle, so that no setup is timed long before or after it.
        setups.insert((len(setups) + 1) // 2, PLAIN)
        # A drafter must also beat the methods that need no training.
        setups.append(Setup(NGRAM, 3))
        config = store.manifest.target_config | (store.manifest.target_config.get("text_config") or {})
        if any(config.get(key) for key in _MTP_KEYS):
            setups += [Setup(MTP, 1), Setup(MTP, 3)]
        results, prefill_share = measure(engine, setups, workloads, settings.rounds, target.max_positions or 2**31)

    requests = workloads[max(workloads)]
    costs = Costs(
        engine=engine.name,
        engine_version=engine.version,
        model=public_model_name(engine.model[0], target, engine.name),
        machine=torch.cuda.get_device_name() if torch.cuda.is_available() else f"an {platform.machine()} CPU",
        target_shape=target.shape,
        target_weights=speed_up.target_weights(target),
        drafter_dtype=dtype,
        drafter_digest=digest,
        prompt_tokens=round(fmean(len(request.prompt) for request in requests)),
        answer_tokens=round(fmean(request.max_tokens for request in requests)),
        prefill_share=prefill_share,
        results=results,
    )
    speed_up.write_costs(out, costs)
    if local_folder and is_export(local_folder) and os.access(local_folder, os.W_OK):
        update_card(local_folder, costs)
    needs_export = is_run and not settings.engine_drafter
    return costs.model_dump() | _advice(costs, engine, settings.engine_drafter or drafter or "", needs_export)


def _workloads(
    store: Store, settings: BenchSettings, may_use_train: bool
) -> tuple[dict[int, list[Request]], list[Replayed]]:
    """Return each concurrency's requests, and the documents of the highest. Those are the ones of `eval --limit`."""

    def request(document: Replayed) -> Request:  # for its longest answer
        tokens, _ = store.tokens_and_mask(document.split, document.index)
        start, stop = max(document.answers[["begin", "end"]].tolist(), key=lambda span: span[1] - span[0])
        start = max(start, 1)  # a prompt cannot be empty
        return Request(tokens[:start].tolist(), min(stop - start, settings.max_new_tokens))

    def text_only(split: str, count: int) -> list[Replayed]:  # a store has no pixels to send
        with_images = set(store.with_images(split).tolist())
        return spread([each for each in replayable(store, split) if each.index not in with_images], count)

    workloads = {}
    for concurrency in settings.concurrency:
        count = max(settings.prompts, 2 * concurrency)
        documents = text_only("val", count) or (text_only("train", count) if may_use_train else [])
        if not documents:
            raise DFlashError(f"the store {store.path} has no held-out answer to text; give one with a --val-fraction")
        # Too few documents are sent again, to keep up the concurrency.
        workloads[concurrency] = list(islice(cycle(in_threads(request, documents)), count))
    return workloads, documents


def _trained(
    name: str, folder: Path, store: Store, documents: list[Replayed], settings: BenchSettings
) -> tuple[Engine, list[Setup]]:
    """Check the drafter, and return a setup for each number of speculative tokens."""
    saved = load_drafter(folder)
    config = saved.drafter.config
    warn_if_trained_on(name, with_trained_on(documents, store, saved.history))
    require_target_shape(saved, store, name)
    warn_if_other_target(name, saved, store, own_tables(saved, store) if saved.foreign_keys else {})
    counts = settings.speculative_tokens or [*(n for n in _USEFUL_TOKENS if n < config.drafted), config.drafted]
    require_can_draft(name, config, counts[-1])
    shape = Shape.of(config, saved.draft_vocab_size(store.manifest.target))
    vocab = None
    if saved.vocabulary is not None:
        vocab = DraftVocab(shape.draft_vocab, "DSpark" in str(published_keys(folder).get("architectures")))
    engine = _engine_for(name, config, vocab, store, settings)
    if engine.name == "llama.cpp":
        require_gguf(settings.engine_drafter, "--engine-drafter", "the exported drafter")
    return engine, [Setup(config.drafter, count, shape) for count in counts]


def _untrained(store: Store, settings: BenchSettings, scratch: Path) -> tuple[Engine, list[Setup]]:
    """Write a drafter of each depth, as `run` would shape it. It serves every block size: no weight depends on that."""
    target = store.manifest.target
    if settings.block_size[0] < 2 or (settings.draft_vocab or 0) >= target.vocab_size:
        raise DFlashError(f"give a --block-size of at least 2, and a --draft-vocab below {target.vocab_size:,}")
    if settings.num_draft_layers[-1] > target.num_layers:
        raise DFlashError(f"--num-draft-layers is more than the target's own {target.num_layers}; lower it")
    config = DrafterConfig(
        width=target.width,
        vocab_size=target.vocab_size,
        layers=store.layers,
        block_size=settings.block_size[-1],
        windows=[None],
        mask_token_id=next(iter(target.spare_token_ids), target.vocab_size - 1),
        **layer_sizes(TrainSettings(store=store.path, out=""), target),
    )
    vocab = DraftVocab(settings.draft_vocab, settings.engine == "llama.cpp") if settings.draft_vocab else None
    engine = _engine_for("a dflash drafter", config, vocab, store, settings)
    setups = []
    for depth in settings.num_draft_layers:
        config = config.model_copy(update={"windows": [None] * depth})
        path = scratch / f"depth-{depth}"
        write_untrained(config, target, settings, path)
        shape = Shape.of(config, settings.draft_vocab or target.vocab_size)
        setups += [Setup(UNTRAINED, block_size - 1, shape, str(path)) for block_size in settings.block_size]
    return engine, setups


def _engine_for(
    name: str, config: DrafterConfig, vocab: DraftVocab | None, store: Store, settings: BenchSettings
) -> Engine:
    target = store.manifest.target
    if why := why_drafter_is_unfit(settings.engine, config, target, vocab):
        raise DFlashError(f"{settings.engine} would not serve {name}: {why}; choose another engine or export")
    if why := why_release_lacks_it(settings.engine, config, target):
        note(f"warning: {settings.engine} may not start or may accept little: {why}")
    return Engine(settings, target, config.drafter)


def _advice(costs: Costs, engine: Engine, drafter: str, needs_export: bool) -> dict[str, Any]:
    """Return each concurrency's fastest result with the command that serves it, and where the drafter stops paying."""
    best = []
    for result in map(costs.best, costs.prefill_share):
        path = "drafter" if needs_export else drafter
        setup = Setup(result.method, result.speculative_tokens, result.shape, path if result.shape else "")
        command = shlex.join(engine.command(result.concurrency, setup.flags(engine.name)))
        if result.shape and needs_export:
            command = f"dflash-train export {shlex.quote(drafter)} --out {path} && {command}"
        best.append(result.model_dump() | {"command": command})
    not_paying = [each for each in costs.prefill_share if drafter and costs.best(each, ours=True).speed_up <= 1]
    return {"best": best, "stops_paying_at": min(not_paying, default=None)}


def measure(
    engine: Engine, setups: list[Setup], workloads: dict[int, list[Request]], rounds: int, max_positions: int
) -> tuple[list[Result], dict[int, float]]:
    """Return the results, and the share of prefill at each concurrency. `workloads` has each concurrency's requests.

    The first setup is one of ours. It and PLAIN must work, and any other that fails is left out with a warning.
    """
    longest = max(len(prompt) + answer for requests in workloads.values() for prompt, answer in requests)
    tokens = min(longest + max(setup.speculative_tokens for setup in setups) + 8, max_positions)  # 8 to spare
    timing_flags = engine.spec.timing_flags.format(tokens=tokens, all_tokens=tokens * max(workloads)).split()

    timings: dict[Setup, dict[int, list[Timing]]] = {setup: defaultdict(list) for setup in setups}
    prefill_seconds = dict.fromkeys(workloads, 0.0)

    def time_setup(setup: Setup) -> None:
        with engine.serving(engine.command(max(workloads), timing_flags + setup.flags(engine.name)), str(setup)):
            for concurrency, requests in workloads.items():
                warm_up = [Request(prompt, min(answer, _WARM_UP_TOKENS)) for prompt, answer in requests[:concurrency]]
                engine.time(warm_up, concurrency)
                timing = engine.time(requests, concurrency)
                if not timing.steps:
                    raise DFlashError("every answer ends at its first token; check that --model is the store's target")
                if setup.shape and not timing.drafts:  # llama.cpp keeps serving without a drafter that it cannot use
                    raise EngineFailure(f"{engine.name} drafted nothing {setup}; check that it fits the target")
                if setup == PLAIN and timing.drafts:
                    raise DFlashError(f"{engine.name} drafts by itself; undo that in --engine-args or the environment")
                timings[setup][concurrency].append(timing)
                if setup == PLAIN:
                    first_tokens = [Request(prompt, 1) for prompt, _ in requests]
                    prefill_seconds[concurrency] += sum(engine.time(first_tokens, concurrency).seconds)

    with progress("bench", rounds * len(setups), "timings") as advance:
        for round_number in range(rounds):
            for setup in reversed(setups) if round_number % 2 else setups:
                advance(0, f"round {round_number + 1}, {setup}")
                try:
                    if setup in timings:
                        time_setup(setup)
                except EngineFailure as failure:
                    if setup in (setups[0], PLAIN):
                        raise
                    note(f"warning: a method is left out: {failure}")
                    del timings[setup]
                advance(1)

    results = []
    prefill_share = {}
    for concurrency in workloads:
        plain = timings[PLAIN][concurrency]
        share = min(prefill_seconds[concurrency] / sum(sum(each.seconds) for each in plain), _MOST_PREFILL)
        prefill_share[concurrency] = share
        in_order = sorted(timings, key=lambda setup: setup != PLAIN)
        results += [compared(setup, concurrency, timings[setup][concurrency], plain, share) for setup in in_order]
    return results, prefill_share


def compared(setup: Setup, concurrency: int, own: list[Timing], plain: list[Timing], prefill_share: float) -> Result:
    """Both lists have one timing for each round, of the same requests. The interval covers rounds and prompts."""
    speed, plain_speed = (
        contributions(np.array([each.tokens for each in timings]), np.array([each.seconds for each in timings]))
        for timings in (own, plain)
    )
    # A round's speed-up is a ratio of two speeds, and is linearised over the prompts as each of those is.
    by_round, plain_by_round = speed.mean(1, keepdims=True), plain_speed.mean(1, keepdims=True)
    ratio = estimate(by_round / plain_by_round * (1 + speed / by_round - plain_speed / plain_by_round))

    acceptance_length = sum(each.decoded for each in own) / sum(each.steps for each in own)
    decoding_share = max(1 / ratio.value - prefill_share, 1 - _MOST_PREFILL)
    cost = acceptance_length * decoding_share / (1 - prefill_share)

    def reachable(wanted: float) -> float | None:
        """Solve the formula in `speed_up.py` for the acceptance length. Prefill alone may take too long."""
        time_left = 1 / wanted - prefill_share
        needed = (1 - prefill_share) * cost / time_left if time_left > 0 else np.inf
        return needed if setup.method == UNTRAINED and needed <= setup.speculative_tokens + 1 else None

    differs = np.array([each.texts for each in own], object) != np.array([each.texts for each in plain], object)
    return Result(
        method=setup.method,
        speculative_tokens=setup.speculative_tokens,
        concurrency=concurrency,
        tokens_per_second=by_round.mean(),
        speed_up=ratio.value,
        interval=ratio.ratio_bounds,
        acceptance_length=acceptance_length,
        prompts=differs.shape[1],
        different_outputs=differs.any(0).sum(),
        step_cost=cost,
        shape=setup.shape,
        break_even=reachable(1),
        to_double=reachable(2),
    )
