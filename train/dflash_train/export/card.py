"""An export's model card, whose text is in `card.jinja`, and the list of runs that its weights went through.

Both are made to be published. They hold no local path, and name sources and files only with `--describe-data`.
"""

import re
import shlex
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any, cast

import tomli_w

from dflash_shared.cards import CARD, code, render_card
from dflash_shared.engines import RELEASES, Family
from dflash_shared.storage.location import write_atomically
from dflash_shared.store.layout import TargetInfo
from dflash_shared.terminal import note
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.evaluation.speed_up import Costs
from dflash_train.export.engines import COUNT_FLAGS, ENGINES, DraftVocab, drafting_flags, why_engine_refuses
from dflash_train.run.checkpoints import DOCUMENTS, INTERVAL, SCORE
from dflash_train.run.folder import RunInfo, Stage

_PRIVATE_SETTINGS = ("init", "from_checkpoint", "mix")  # their values are paths or source names
_SPEED_SECTION = re.compile(r"^## Speed\n.*?(?=^## )", re.MULTILINE | re.DOTALL)


def public_stages(info: RunInfo, step: int, describe_data: bool) -> list[Stage]:
    """Return the stages without paths, and without names unless `describe_data` is set.

    A source that this run's `--mix` leaves out is never named, even in an earlier stage that trained on it.
    """
    mix = cast(dict[str, float], info.settings.get("mix") or {})
    excluded = {name for name, weight in mix.items() if not weight}
    stages = [stage.model_copy(deep=True) for stage in info.stages(step)]
    for stage in stages:
        stage.init = stage.init and "another drafter"  # a relative path cannot be told from a Hub id
        if stage.data:
            shares: dict[str, float] = defaultdict(float)
            for name, share in stage.data.shares.items():
                if describe_data and name not in excluded:
                    shares[PurePosixPath(name).name] += share  # a source whose stem is ambiguous is named by its path
            if not describe_data or excluded.intersection(stage.data.shares):  # a file may bear its source's name
                stage.data.files = []
            stage.data.shares = dict(shares)
    return stages


def model_card(
    info: RunInfo, stages: list[Stage], record: dict[str, Any], layout: str, vocab: DraftVocab | None = None
) -> str:
    """Return the card as Markdown. `stages` are from `public_stages`, and `record` is the checkpoint's."""
    drafter = info.drafter
    # Only a model from the Hub has a revision. Any other is a local path, and gets a placeholder.
    target = info.target.model_copy(update={} if info.target.revision else {"model": "TARGET"})
    if target.base_model == info.target.model:
        target.base_model = target.model
    elif target.base_model and not target.base_revision:
        target.base_model = "BASE"

    settings = {name: value for name, value in info.settings.items() if value is not None}  # TOML has no null
    left_out = [f"# {name} was set, and is not shown\n" for name in _PRIVATE_SETTINGS if settings.pop(name, None)]

    return render_card(
        __package__,
        info=info,
        kind=DRAFTERS[drafter.drafter].kind,
        target=target,
        public_name=public_name(info.target),
        acceptance=record.get(SCORE),
        interval=record.get(INTERVAL),
        documents=record.get(DOCUMENTS),
        vocab=vocab,
        refusals={engine: why_engine_refuses(engine, drafter, info.target, vocab) for engine in ENGINES[layout]},
        releases=RELEASES,
        family=Family(target.model, target.model_type, target.architectures),
        flags=lambda engine, path: shlex.join(drafting_flags(engine, drafter.drafter, drafter.drafted, path)),
        stages=stages,
        longest_context=max((stage.data.longest_document or 0 for stage in stages if stage.data), default=0),
        recipe="".join(left_out) + tomli_w.dumps(settings),
    )


def public_name(target: TargetInfo) -> str:
    """Return the target's Hub id, or describe it without its folder's name, which may be private."""
    return target.model if target.revision else f"a local {target.model_type} model"


def update_card(export: Path, costs: Costs) -> None:
    """Put the measured speed-ups in the card, and the best number of speculative tokens in that engine's command.

    Nothing else changes, since the user may have edited the card.
    """
    card = export / CARD
    if not card.is_file():
        return
    best = [costs.best(concurrency, ours=True) for concurrency in sorted(costs.prefill_share)]
    lines = [
        "## Speed\n",
        f"Measured by `dflash-train bench` for {code(costs.setup)}. Decoding was greedy, on held-out prompts of "
        f"about {costs.prompt_tokens:,} tokens with answers of {costs.answer_tokens:,}. That engine's command below "
        "has the first row's number of speculative tokens.\n",
        "| Concurrency | Best number of speculative tokens | Speed-up | 95% interval | Tokens a second |",
        "|---|---|---|---|---|",
    ]
    for result in best:
        interval = "{:.2f} to {:.2f}".format(*result.interval) if result.interval else "None"
        speed_up = ("**{:.2f}**" if result.speed_up > 1 else "{:.2f}, slower than no drafter").format(result.speed_up)
        cells = (result.concurrency, result.speculative_tokens, speed_up, interval, f"{result.tokens_per_second:,.1f}")
        lines.append("| " + " | ".join(map(str, cells)) + " |")

    before = card.read_bytes().decode(errors="replace")
    after, has_section = _SPEED_SECTION.subn(lambda _: "\n".join(lines) + "\n\n", before, count=1)
    for flag, more in COUNT_FLAGS.get(costs.engine, {}).items():
        after = re.sub(rf"{flag} \d+", f"{flag} {best[0].speculative_tokens + more}", after)
    if has_section and after != before:
        write_atomically(card, after)
        note(f"put the speed-up in {card}")
