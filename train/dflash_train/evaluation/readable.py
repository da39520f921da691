"""The result of `dflash-train eval` as text for a person."""

from heapq import nlargest
from typing import Any

from dflash_shared.store.sources import MOST_SOURCES_SHOWN
from dflash_shared.terminal import aligned, printable

_MEANING_BY_ANSWERS = {
    "greedy": "The answers are the target's own and greedy, so this equals live decoding.",
    "sampled": "The answers were sampled from the target, so this equals live decoding in distribution.",
    "unknown": "The answers are not known to be the target's own, so this is only a proxy for live decoding.",
}


def readable(result: dict[str, Any]) -> str:
    """result: what `--json` would print."""
    lines = [f"acceptance length {_length(result)}; {_size(result)}, {result['steps']:,} steps"]
    for tree in result["trees"]:
        lines.append(f"with a tree of {tree['budget']}: {_length(tree)}; no engine verifies trees yet")
    sources = result["by_source"]
    if len(sources) > 1:
        largest = set(nlargest(MOST_SOURCES_SHOWN, sources, lambda name: sources[name]["steps"]))
        lines += [_group(printable(name), group) for name, group in sources.items() if name in largest]
        if len(sources) > len(largest):
            lines.append(f"  {len(sources) - len(largest):,} smaller sources are listed by --json")
    if len(result["by_context_length"]) > 1:
        lines += [_group(f"context up to {group['up_to']:,}", group) for group in result["by_context_length"]]
    lines.append(f"accepted by position  {_rates(result['by_position'])}")
    if result["trees"]:  # only a tree can use the drafter's second and later choices
        for k, rates in result["top_k_accuracy"].items():
            label = f"top-{k} accuracy"
            lines.append(f"{label:<20}  {_rates(rates)}")
    if result["loss"] is not None:
        lines.append(f"loss {result['loss']:.3f} nats a slot")
    if result["temperature"] is not None:
        lines.append(f"answered at temperature {result['temperature']:g}")

    if result["control"]:
        lines.append("This is a control, judged on random states.")
    else:
        lines.append(_MEANING_BY_ANSWERS[result["answers"]])
    if "predicted" in result:
        lines += _predictions(result)
    return "\n".join(lines)


def _predictions(result: dict[str, Any]) -> list[str]:
    rows = [("concurrency", "speculative tokens", "acceptance length", "step cost", "predicted speed-up", "")]
    for row in result["predicted"]:
        counts = (str(row["concurrency"]), str(row["speculative_tokens"]))
        figures = (f"{row['acceptance_length']:.3f}", f"{row['step_cost']:.2f}", f"{row['speed_up']:.2f}")
        verdict = "best" if row["speed_up"] > 1 else "best, but slower than no drafter"
        rows.append((*counts, *figures, verdict if row in result["best"] else ""))
    return ["", aligned(rows), "This assumes that:", *(f"  {printable(text)}" for text in result["assumptions"])]


def _group(name: str, group: dict[str, Any]) -> str:
    return f"  {name}: {_length(group)}; {_size(group)}"


def _size(group: dict[str, Any]) -> str:
    documents, conversations = group["documents"], group["conversations"]
    return f"{documents:,} documents" + (f" of {conversations:,} conversations" if conversations < documents else "")


def _length(result: dict[str, Any]) -> str:
    """An acceptance length with its interval, and the speed-up if one was estimated."""
    text = f"{result['acceptance_length']:.3f}"
    if result["interval"]:
        low, high = result["interval"]
        text += f" (95% interval {low:.3f} to {high:.3f})"
    else:
        text += " (no interval)"
    if result.get("speed_up"):
        text += f", an estimated {result['speed_up']:.2f} times plain decoding's speed"
    return text


def _rates(rates: list[float | None]) -> str:
    return "  ".join(f"{slot}: {rate:.1%}" for slot, rate in enumerate(rates, 1) if rate is not None)
