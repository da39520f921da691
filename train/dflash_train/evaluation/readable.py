"""The result of `dflash-train eval`, for a person."""

from typing import Any

_MEANING = {
    "greedy": "The answers are the target's own and greedy, so this equals live decoding.",
    "sampled": "The answers were sampled from the target, so this equals live decoding in distribution.",
    "unknown": "The answers are not known to be the target's own, so this is only a proxy for live decoding.",
}


def readable(result: dict[str, Any]) -> str:
    lines = [f"acceptance length {_length(result)}; {result['documents']:,} documents, {result['steps']:,} steps"]
    lines += [f"with a tree of {tree['budget']}: {_length(tree)}" for tree in result["trees"]]
    lines.append(f"accepted by position  {_rates(result['by_position'])}")
    if result["trees"]:
        lines += [f"{f'top-{k} accuracy':<20}  {_rates(rates)}" for k, rates in result["top_k_accuracy"].items()]
    if result["loss"] is not None:
        lines.append(f"loss {result['loss']:.3f} nats a slot")
    lines.append("This is a control, judged on random states." if result["control"] else _MEANING[result["answers"]])
    return "\n".join(lines)


def _length(result: dict[str, Any]) -> str:
    interval = "95% interval {:.3f} to {:.3f}".format(*result["interval"]) if result["interval"] else "no interval"
    speed = f", an estimated {result['speed_up']:.2f} times plain decoding's speed" if result["speed_up"] else ""
    return f"{result['acceptance_length']:.3f} ({interval}){speed}"


def _rates(rates: list[float | None]) -> str:
    return "  ".join(f"{slot}: {rate:.1%}" for slot, rate in enumerate(rates, 1) if rate is not None)
