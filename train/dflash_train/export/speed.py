"""The model card's section on served speed. `export` writes it, and `bench` brings it up to date."""

import re
from pathlib import Path

from dflash_shared.storage.local import write_atomically
from dflash_shared.terminal import note
from dflash_train.export.engines import with_speculative_tokens
from dflash_train.export.markdown import code
from dflash_train.formats.costs import Costs

HEADING = "## Speed"
NOT_MEASURED = (
    "Not measured. `dflash-train bench` times it in your engine and finds the best number of speculative tokens, which "
    "is often lower than the one in the commands below."
)
_SECTION = re.compile(rf"^{HEADING}\n.*?(?=^## )", re.MULTILINE | re.DOTALL)


def with_speed(card: str, costs: Costs) -> str:
    """Put the measured speed-ups in the card, and the best number of speculative tokens in that engine's command."""
    best = [costs.best(concurrency, ours=True) for concurrency in sorted(costs.prefill_share)]
    lines = [
        f"{HEADING}\n",
        f"Measured by `dflash-train bench` for {code(costs.setup)}. Decoding was greedy, on held-out prompts of "
        f"about {costs.prompt_tokens:,} tokens with answers of {costs.answer_tokens:,}. That engine's command below "
        "has the first row's number of speculative tokens.\n",
        "| Concurrency | Best number of speculative tokens | Speed-up | 95% interval | Tokens a second |",
        "|---|---|---|---|---|",
    ]
    for row in best:
        interval = "{:.2f} to {:.2f}".format(*row.interval) if row.interval else "None"
        speed_up = f"**{row.speed_up:.2f}**" if row.speed_up > 1 else f"{row.speed_up:.2f}, slower than no drafter"
        cells = (row.concurrency, row.speculative_tokens, speed_up, interval, f"{row.tokens_per_second:,.1f}")
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    card, has_section = _SECTION.subn(lambda _: "\n".join(lines) + "\n\n", card, count=1)
    return with_speculative_tokens(card, costs.engine, best[0].speculative_tokens) if has_section else card


def update_card(card: Path, costs: Costs) -> None:
    """Change only what `with_speed` does, since the user may have edited the rest."""
    before = card.read_bytes().decode(errors="replace")
    after = with_speed(before, costs)
    if after != before:
        write_atomically(card, after)
        note(f"put the speed-up in {card}")
