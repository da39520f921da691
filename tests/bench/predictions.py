"""Predicted against measured speed-up, as a table and a chart. docs/results.md reports it.

    python tests/bench/predictions.py --store STORE --chart FILE.svg --pair DRAFTER MEASURED COSTS [--pair ...]

MEASURED is the file that `dflash-train bench DRAFTER` wrote. COSTS is another, from `bench` without a drafter, and is
all that the prediction knows of the engine. Both figures are for the same prompts.
"""

import argparse
from html import escape
from pathlib import Path

from dflash_train import api
from dflash_train.evaluation.speed_up import read_costs

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
SIDE = 360  # of the plot, in pixels
TOLERANCE = 0.1


def points(store, drafter, measured_file, costs_file):
    """Return a label, and the measured and the predicted speed-up of each of the drafter's rows."""
    measured = read_costs(measured_file)
    assert read_costs(costs_file).drafter_digest is None, "these costs were fitted to a trained drafter"
    rows = [row for row in measured.results if row.shape]
    (prompts,) = {row.prompts for row in rows}
    predicted = api.evaluate(drafter, store=store, limit=prompts, costs=costs_file)["predicted"]
    by_setting = {(row["speculative_tokens"], row["concurrency"]): row for row in predicted}
    label = f"{measured.model}, {rows[0].shape.kind}, {rows[0].shape.draft_vocab:,} tokens"
    pairs = []
    for row in rows:
        own = by_setting[row.speculative_tokens, row.concurrency]
        pairs.append((row.speed_up, own["speed_up"]))
        print(
            f"{label}; K {row.speculative_tokens}, concurrency {row.concurrency}: acceptance "
            f"{row.acceptance_length:.3f} live, {own['acceptance_length']:.3f} replayed; speed-up "
            f"{row.speed_up:.3f} measured, {own['speed_up']:.3f} predicted, {own['speed_up'] / row.speed_up - 1:+.1%}"
        )
    return label, pairs


def chart(groups):
    values = [value for _, pairs in groups for pair in pairs for value in pair]
    ticks = [fifths / 5 for fifths in range(int(min(values) * 5), int(max(values) * 5) + 2)]
    low, high = ticks[0], ticks[-1]

    def x(value):
        return round(SIDE * (value - low) / (high - low), 1)

    def y(value):
        return round(SIDE - x(value), 1)

    above, below = 1 + TOLERANCE, 1 - TOLERANCE
    band = [(low, low * below), (high, high * below), (high, high * above), (low, low * above)]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="-56 -12 {SIDE + 380} {SIDE + 60}" width="{SIDE + 380}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect x="-56" y="-12" width="{SIDE + 380}" height="{SIDE + 60}" fill="white"/>',
        f'<svg width="{SIDE}" height="{SIDE}"><polygon fill="#eee" points="'
        + " ".join(f"{x(a)},{y(b)}" for a, b in band)
        + '"/></svg>',
        f'<path stroke="#555" fill="none" d="M0 0V{SIDE}H{SIDE}M0 {SIDE}L{SIDE} 0"/>',
        f'<text x="{SIDE / 2}" y="{SIDE + 38}" text-anchor="middle">measured speed-up</text>',
        f'<text transform="translate(-40 {SIDE / 2}) rotate(-90)" text-anchor="middle">predicted speed-up</text>',
        f'<text x="{SIDE + 20}" y="{SIDE}">The grey band is within {TOLERANCE:.0%}.</text>',
    ]
    for tick in ticks:
        parts.append(f'<text x="{x(tick)}" y="{SIDE + 18}" text-anchor="middle">{tick:.1f}</text>')
        parts.append(f'<text x="-8" y="{y(tick) + 4}" text-anchor="end">{tick:.1f}</text>')
    for number, (label, pairs) in enumerate(groups):
        colour = COLOURS[number % len(COLOURS)]
        parts += [f'<circle cx="{x(a)}" cy="{y(b)}" r="4" fill="{colour}"/>' for a, b in pairs]
        parts.append(f'<text x="{SIDE + 20}" y="{12 + 20 * number}" fill="{colour}">● {escape(label)}</text>')
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", required=True)
    parser.add_argument("--chart", type=Path, required=True)
    parser.add_argument("--pair", nargs=3, action="append", required=True, metavar=("DRAFTER", "MEASURED", "COSTS"))
    options = parser.parse_args()
    groups = [points(options.store, *pair) for pair in options.pair]
    errors = sorted(abs(predicted / measured - 1) for _, pairs in groups for measured, predicted in pairs)
    within = sum(error <= TOLERANCE for error in errors)
    print(f"{within} of {len(errors)} are within 10%; median {errors[len(errors) // 2]:.1%}, worst {errors[-1]:.1%}")
    options.chart.write_text(chart(groups), encoding="utf-8")


if __name__ == "__main__":
    main()
