"""`dflash-train export`: writes a run's checkpoint as config.json, model.safetensors and a model card."""

import filecmp
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash_shared.drafter_files import CONFIG_FILE, RUN_FILE, drafter_files, published_keys
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.storage.local import PARTIAL, is_vacant, restrict
from dflash_shared.storage.location import Location
from dflash_shared.storage.s3_mirror import for_reading, for_writing
from dflash_shared.storage.sealed import to_json
from dflash_shared.store.reader import manifest_files
from dflash_shared.terminal import note
from dflash_train.drafter.finite import require_finite
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.evaluation.speed_up import COSTS_FILE, Costs, Shape, read_costs, target_weights, weights_digest
from dflash_train.export.card import model_card, public_stages, update_card
from dflash_train.export.engines import ENGINES, DraftVocab, why_drafter_is_unfit, why_engine_refuses
from dflash_train.export.vocabulary import choose_tokens, stores_of_run
from dflash_train.run.checkpoints import MODEL, SCORE, is_not_optimizer, record_of, write_tensors
from dflash_train.run.folder import RunInfo
from dflash_train.settings import ExportSettings
from dflash_train.weights.loading import load_run
from dflash_train.weights.published import DESCRIBES_DATA_KEY, LINEAGE_KEY, VERSION_KEY, exported, with_draft_vocab

CARD = "README.md"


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
    stores = stores_of_run(run, info, settings.store) if vocab else []

    config, weights = exported(drafter, info.target, settings.layout)
    stages = public_stages(info, step, settings.describe_data)
    config |= {LINEAGE_KEY: [stage.model_dump() for stage in stages], DESCRIBES_DATA_KEY: settings.describe_data}
    if vocab:
        tokens = choose_tokens(vocab.size, stores, info)
        _, lm_head = stores[0].embedding_and_head(torch.device("cpu"), torch.bfloat16)
        weights = with_draft_vocab(weights, lm_head.weight[tokens], tokens)
        config["draft_vocab_size"] = vocab.size
        if vocab.named_as_dspark:
            config["architectures"] = [DRAFTERS["dspark"].kind.architecture]
            config["sample_from_anchor"] = drafter.config.sample_from_anchor
    require_finite(weights, f"{run} in bfloat16")  # folding the scales in, or rounding, can overflow

    card = model_card(info, stages, record, settings.layout, vocab)
    costs = _own_costs(run, settings, weights_digest(weights))
    if evidence := _why_no_faster(info, record.get(SCORE), settings.draft_vocab, costs):
        note(f"warning: {run} is no better than no drafter: {evidence}; train it longer, or make it smaller")
    with for_writing(settings.out, [CONFIG_FILE]) as (folder, publish):
        inputs = [*drafter_files(run), *manifest_files(*(store.path for store in stores))]
        _write(config, weights, card, folder, settings.overwrite, inputs)
        if costs:
            update_card(folder / CARD, costs)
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


def _why_no_faster(info: RunInfo, acceptance: float | None, draft_vocab: int | None, costs: Costs | None) -> str | None:
    """Give the evidence, measured or estimated, that plain decoding is as fast."""
    if costs:
        fastest = max(result.speed_up for result in costs.results if result.shape)
        return f"it reached {fastest:.2f} times the speed of plain decoding in {costs.engine}" if fastest <= 1 else None
    draft_cost = Shape.of(info.drafter, draft_vocab or info.target.vocab_size).weights / target_weights(info.target)
    if acceptance and acceptance <= 1 + draft_cost:  # even if verifying a draft cost no more than one token
        return f"its acceptance length is {acceptance:.2f}, and drafting alone costs about {draft_cost:.2f} steps"
    return None


def _require_servable(run: str, info: RunInfo, settings: ExportSettings, vocab: DraftVocab | None) -> None:
    """Refuse unless `--engine` can serve the drafter.

    Without that flag, some engine of the format must suit the drafter. It may come to serve the target only later.
    """
    engines = ENGINES[settings.layout]
    if settings.engine:
        if settings.engine not in engines:
            raise DFlashError(
                f"--engine {settings.engine} does not load --format {settings.layout}; choose the other one"
            )
        engines = (settings.engine,)

    refusals = {engine: why_engine_refuses(engine, info.drafter, info.target, vocab) for engine in engines}
    unfit = all(why_drafter_is_unfit(engine, info.drafter, info.target, vocab) for engine in engines)
    if all(refusals.values()) and (unfit or settings.engine):
        first = engines[0]
        fix = "choose another engine or format" if unfit else "choose another --engine, or none to export all the same"
        raise DFlashError(f"{first} would not serve {run} as it was trained: {refusals[first]}; {fix}")
    for engine, why in refusals.items():
        if why:
            note(f"warning: not for {engine}: {why}")


def _write(
    config: dict[str, Any], weights: dict[str, Tensor], card: str, out: Path, overwrite: bool, inputs: Sequence[object]
) -> None:
    """Write the files in a folder of their own first, so that a crash leaves no half-written file in `out`."""
    if not is_vacant(out) and not is_export(out):
        raise DFlashError(f"{out} exists and is not an exported drafter; choose a new or empty folder as --out")
    staged = out / f"export{PARTIAL}"
    with accessing("write", out):
        staged.mkdir(parents=True, exist_ok=True)
        # Weights can memorise their training text. An export that is replaced stays as private as it was.
        restrict(staged, [*inputs, *drafter_files(out), out / CARD], is_folder=True)
        try:
            Location(staged).write(CONFIG_FILE, (to_json(config, indent=2) + "\n").encode())
            Location(staged).write(CARD, card.encode(errors="replace"))
            write_tensors(staged / MODEL, weights, {"format": "pt"})
            _move_into_place(staged, out, overwrite)
        finally:
            shutil.rmtree(staged)
    restrict(out, inputs, is_folder=True)


def _move_into_place(staged: Path, out: Path, overwrite: bool) -> None:
    if overwrite or not (out / MODEL).exists():
        # The weights are the first to go and the last to come, so that they never lie beside another drafter's config.
        (out / MODEL).unlink(missing_ok=True)
        for name in (CONFIG_FILE, CARD, MODEL):
            (staged / name).replace(out / name)
        return

    if not filecmp.cmp(staged / MODEL, out / MODEL, shallow=False):
        raise DFlashError(f"{out} holds another drafter; pass --overwrite or choose another --out")
    # The card and the config that are there may name data that these leave out.
    if published_keys(out).get(DESCRIBES_DATA_KEY) != published_keys(staged)[DESCRIBES_DATA_KEY]:
        raise DFlashError(
            f"{out} holds this drafter, exported by an earlier release or with another --describe-data; "
            "pass --overwrite to replace its config and card"
        )
    # This drafter is there already. The user may have edited its config or card, so only a missing one is written.
    for name in (CONFIG_FILE, CARD):
        if not (out / name).exists():
            (staged / name).replace(out / name)


def is_export(folder: Path) -> bool:
    """Say whether the folder holds one of our own exports."""
    file = folder / CONFIG_FILE
    return file.is_file() and VERSION_KEY.encode() in file.read_bytes()
