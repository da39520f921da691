"""`dflash-train export`: writes a run's checkpoint as config.json, model.safetensors and a model card.

`--draft-vocab` keeps only the commonest tokens in the LM head. That head is most of a small drafter's work, yet most
tokens are too rare ever to be drafted correctly. The target's output does not change: the others are never guessed.
"""

import filecmp
import math
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dflash_shared.cards import CARD
from dflash_shared.drafter_files import CONFIG_FILE, RUN_FILE, drafter_files, published_keys
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.storage.lease import is_vacant
from dflash_shared.storage.location import PARTIAL, Location
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.retry import in_threads
from dflash_shared.storage.s3_mirror import for_reading, for_writing
from dflash_shared.storage.sealed import to_json
from dflash_shared.store.reader import Store, manifest_files, open_store
from dflash_shared.terminal import note
from dflash_train.drafter.finite import require_finite
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.evaluation.speed_up import COSTS_FILE, Costs, Shape, read_costs, target_weights, weights_digest
from dflash_train.export.card import model_card, public_stages, update_card
from dflash_train.export.engines import ENGINES, DraftVocab, why_drafter_is_unfit, why_engine_refuses
from dflash_train.run.checkpoints import MODEL, SCORE, is_not_optimizer, record_of, write_tensors
from dflash_train.run.folder import RunInfo, find_store
from dflash_train.settings import ExportSettings
from dflash_train.weights.loading import load_run
from dflash_train.weights.published import DESCRIBES_DATA_KEY, STAGES_KEY, VERSION_KEY, add_draft_vocab, exported

_MOST_DOCUMENTS = 10_000  # that are counted of each source
_WARNING_SHARE = 0.05  # of one source's answer tokens
_Sample = dict[str, list[tuple[Store, str, int]]]  # by source, each document's store, split and number


def export(run: str, settings: ExportSettings, *, check_engines: bool = True) -> None:
    """Write the config, the weights in bfloat16 and a model card to `settings.out`."""
    if settings.store and not settings.draft_vocab:
        raise DFlashError("--store is read only for --draft-vocab; add that, or leave --store out")
    vocab = DraftVocab(settings.draft_vocab, settings.engine == "llama.cpp") if settings.draft_vocab else None
    with for_reading(run, [RUN_FILE], is_not_optimizer) as folder:
        info, drafter, step = load_run(folder, settings.checkpoint)
        record = record_of(folder, step)
    if info.drafter.control:
        raise DFlashError(f"{run} is a control, which never saw real states; export a run trained without --control")
    if check_engines:
        _require_servable(run, info, settings, vocab)
    stores = []
    if settings.store:
        stores = [open_store(settings.store)]
        if stores[0].manifest.target.fingerprint != info.target.fingerprint:
            raise DFlashError(f"{stores[0].path} is for other weights than the run's target; give its own as --store")
    elif vocab:
        fix = "--draft-vocab needs it, so give it as --store"
        stores = [find_store(run, info, store_id, fix) for store_id in info.store_ids]

    config, weights = exported(drafter, info.target, settings.layout)
    stages = public_stages(info, step, settings.describe_data)
    config |= {STAGES_KEY: [stage.model_dump() for stage in stages], DESCRIBES_DATA_KEY: settings.describe_data}
    if vocab:
        tokens = choose_tokens(vocab.size, stores, info)
        _, lm_head = stores[0].embedding_and_lm_head(torch.device("cpu"), torch.bfloat16)
        add_draft_vocab(config, weights, lm_head.weight[tokens], tokens)
        if vocab.named_as_dspark:
            config["architectures"] = [DRAFTERS["dspark"].kind.architecture]
            config["sample_from_anchor"] = drafter.config.sample_from_anchor
    require_finite(weights, f"{run} in bfloat16")  # folding the scales in, or rounding, can overflow

    costs = _own_costs(run, settings, weights_digest(weights))
    _warn_if_no_faster(run, info, record.get(SCORE), settings.draft_vocab, costs)
    card = model_card(info, stages, record, settings.layout, vocab)
    inputs = [*drafter_files(run), *manifest_files(*(store.path for store in stores))]
    with for_writing(settings.out, [CONFIG_FILE]) as (out, publish):
        if not is_vacant(out) and not is_export(out):
            raise DFlashError(f"{out} exists and is not an exported drafter; choose a new or empty folder as --out")
        staged = out / f"export{PARTIAL}"  # so that a crash leaves no half-written file in `out` itself
        with accessing("write", out):
            staged.mkdir(parents=True, exist_ok=True)
            # Weights can memorise their training text. An export that is replaced stays as private as it was.
            restrict(staged, [*inputs, *drafter_files(out), out / CARD], is_folder=True)
            try:
                Location(staged).write(CONFIG_FILE, (to_json(config, indent=2) + "\n").encode())
                Location(staged).write(CARD, card.encode(errors="replace"))
                write_tensors(staged / MODEL, weights, {"format": "pt"})
                _move_into_place(staged, out, settings.overwrite)
            finally:
                shutil.rmtree(staged)
        restrict(out, inputs, is_folder=True)
        if costs:
            update_card(out, costs)
        publish(MODEL)


def _own_costs(run: str, settings: ExportSettings, digest: str) -> Costs | None:
    """Return what `bench` measured for these very weights, if it has."""
    if settings.costs:
        costs = read_costs(settings.costs)
        if costs.drafter_digest != digest:
            raise DFlashError(f"{settings.costs} was measured with another drafter; export without --costs, then bench")
        return costs
    for folder in (settings.out, run):
        if digest.encode() in (Location(folder).read(COSTS_FILE) or b""):
            return read_costs(f"{folder}/{COSTS_FILE}")
    return None


def _warn_if_no_faster(run: str, info: RunInfo, accepted: float | None, vocab: int | None, costs: Costs | None) -> None:
    """Go by the measured speed, or else by the acceptance length against an estimated cost."""
    draft_cost = Shape.of(info.drafter, vocab or info.target.vocab_size).weights / target_weights(info.target)
    if costs and (fastest := max(result.speed_up for result in costs.results if result.shape)) <= 1:
        evidence = f"it reached {fastest:.2f} times the speed of plain decoding in {costs.engine}"
    elif not costs and accepted and accepted <= 1 + draft_cost:  # even if verifying cost no more than one token
        evidence = f"its acceptance length is {accepted:.2f}, and drafting alone costs about {draft_cost:.2f} steps"
    else:
        return
    note(f"warning: {run} is no better than no drafter: {evidence}; train it longer, or make it smaller")


def _require_servable(run: str, info: RunInfo, settings: ExportSettings, vocab: DraftVocab | None) -> None:
    """Refuse unless `--engine` can serve the drafter.

    Without that flag, some engine of the format must suit the drafter. It may come to serve the target only later.
    """
    engines = (settings.engine,) if settings.engine else ENGINES[settings.layout]
    if engines[0] not in ENGINES[settings.layout]:
        raise DFlashError(f"--engine {settings.engine} does not load --format {settings.layout}; choose the other one")
    refusals = {engine: why_engine_refuses(engine, info.drafter, info.target, vocab) for engine in engines}
    unfit = all(why_drafter_is_unfit(engine, info.drafter, info.target, vocab) for engine in engines)
    if all(refusals.values()) and (unfit or settings.engine):
        first = engines[0]
        fix = "choose another engine or format" if unfit else "choose another --engine, or none to export all the same"
        raise DFlashError(f"{first} would not serve {run} as it was trained: {refusals[first]}; {fix}")
    for engine, why in refusals.items():
        if why:
            note(f"warning: not for {engine}: {why}")


def _move_into_place(staged: Path, out: Path, overwrite: bool) -> None:
    """If the same drafter is there already, only a missing file is written, as the user may have edited the rest."""
    replaces = overwrite or not (out / MODEL).exists()
    if replaces:  # the weights are the first to go and the last to come, so they never lie beside another's config
        (out / MODEL).unlink(missing_ok=True)
    elif not filecmp.cmp(staged / MODEL, out / MODEL, shallow=False):
        raise DFlashError(f"{out} holds another drafter; pass --overwrite or choose another --out")
    elif published_keys(out).get(DESCRIBES_DATA_KEY) != published_keys(staged)[DESCRIBES_DATA_KEY]:
        raise DFlashError(  # the card and the config that are there may name data that these leave out
            f"{out} holds this drafter, exported by an earlier release or with another --describe-data; "
            "pass --overwrite to replace its config and card"
        )
    for name in (CONFIG_FILE, CARD, MODEL):
        if replaces or not (out / name).exists():
            (staged / name).replace(out / name)


def is_export(folder: Path) -> bool:
    """Say whether the folder holds one of our own exports."""
    file = folder / CONFIG_FILE
    return file.is_file() and VERSION_KEY.encode() in file.read_bytes()


def choose_tokens(size: int, stores: Sequence[Store], info: RunInfo) -> Tensor:
    """Return the ids, ascending, of the commonest tokens in the training answers, with sources mixed as in the run."""
    if size >= info.target.vocab_size:
        raise DFlashError(f"--draft-vocab {size} is not below the target's {info.target.vocab_size:,} tokens; lower it")
    mix = info.data.shares if info.data else {}
    training = _sample(stores, "train")
    training = {name: own for name, own in training.items() if name in mix} or training
    if not training:
        raise DFlashError(f"{stores[0].path} has no training answers to choose tokens by; give another --store")
    frequency = torch.zeros(info.target.vocab_size, dtype=torch.float64)
    for name, answer, weight in _answers(training):
        frequency.index_add_(0, answer, frequency.new_full(answer.shape, mix.get(name, 1) * weight))
    frequency[info.target.stop_token_ids] = torch.inf
    # Among unseen tokens the lowest ids win, which in most tokenizers are the commonest.
    tokens = frequency.sort(descending=True, stable=True).indices[:size].sort().values

    # Held-out answers show the true loss, and also that of a source which the run left out.
    is_dropped = torch.ones_like(frequency).index_fill(0, tokens, 0)
    lost: dict[str, float] = defaultdict(float)
    for name, answer, weight in _answers(training | _sample(stores, "val")):
        lost[name] += weight * float(is_dropped[answer].sum())
    losers = [name for name, share in lost.items() if share > _WARNING_SHARE]
    if losers:
        worst = max(losers, key=lost.__getitem__)
        others = f", and over {_WARNING_SHARE:.0%} of those of {len(losers) - 1:,} more" if len(losers) > 1 else ""
        note(
            f"warning: --draft-vocab {size} cannot draft {lost[worst]:.0%} of the answer tokens of the source {worst}"
            f"{others}; compare this export with the run in `dflash-train eval`, or raise it"
        )
    return tokens


def _sample(stores: Sequence[Store], split: str) -> _Sample:
    """For each source that has answers in the split, choose evenly spaced documents."""
    by_source: _Sample = defaultdict(list)
    for store in stores:
        index = store.index(split)
        for number in np.flatnonzero(index["supervised"]).tolist():
            by_source[store.manifest.sources[index["source"][number]].source_name].append((store, split, number))
    return {name: own[:: math.ceil(len(own) / _MOST_DOCUMENTS)] for name, own in by_source.items()}


def _answers(sample: _Sample) -> Iterator[tuple[str, Tensor, float]]:
    """Yield each document's source, its answer tokens, and the share of its source that each token stands for."""
    read = in_threads(lambda each: each[0].tokens_and_mask(*each[1:]), chain(*sample.values()))
    for name, own in sample.items():
        total = sum(int(store.index(split)["supervised"][number]) for store, split, number in own)
        for tokens, mask in islice(read, len(own)):
            yield name, tokens[mask], 1 / total
