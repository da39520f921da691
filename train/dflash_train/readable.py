"""The results of `run --dry-run`, `eval` and `bench` as text, made from the objects that `--json` prints."""

from typing import Any

from rich import filesize

from dflash_shared.store.sources import abridged
from dflash_shared.terminal import aligned, printable

_MEANING_BY_ANSWERS = {
    "greedy": "The answers are the target's own and greedy, so this equals live decoding.",
    "sampled": "The answers were sampled from the target, so this equals live decoding in distribution.",
    "unknown": "The answers are not known to be the target's own, so this is only a proxy for live decoding.",
    "control": "This is a control, evaluated on random states.",
}
Values = dict[str, Any]


def readable_estimate(cost: Values) -> str:
    """cost: the estimate of a run."""
    where = cost["device"] if cost["workers"] == 1 else f"each of {cost['workers']} workers ({cost['device']})"
    lines = [
        f"the drafter has {cost['parameters']:,} parameters",
        f"an epoch is {cost['steps_per_epoch']:,} steps and {cost['tokens_per_epoch']:,} tokens; "
        f"the run is {cost['steps']:,} steps and about {cost['tokens']:,} tokens",
        f"a step is about {cost['flops_per_step']:.2e} FLOP, "
        f"with up to {filesize.decimal(cost['peak_memory_bytes'])} of tensors on {where}",
        f"a step reads about {filesize.decimal(cost['read_bytes_per_step'])} of the store, "
        f"so storage should deliver {filesize.decimal(cost['read_bytes_per_second'])}/s",
    ]
    source_line = "{}: {documents:,} documents, {epochs:,.2f} epochs, {share:.1%} of the supervised tokens"
    lines += abridged([source_line.format(name, **source) for name, source in _largest_first(cost["sources"], "share")])
    if cost["repeated_answers"]:
        lines.append(f"{cost['repeated_answers']:,} answers are duplicates, and each is trained on once per epoch")
    return printable("\n".join(lines))


def _largest_first(sources: dict[str, Values], size: str) -> list[tuple[str, Values]]:
    return sorted(sources.items(), key=lambda source: -source[1][size])


def readable(result: Values) -> str:
    """result: that of `eval`."""
    lines = [f"acceptance length {_length(result)}; {_size(result)}, {result['steps']:,} steps"]
    for tree in result["trees"]:
        lines.append(f"with a tree of {tree['budget']}: {_length(tree)}; no engine verifies trees yet")

    if len(sources := _largest_first(result["by_source"], "steps")) > 1:
        lines += [f"  {line}" for line in abridged([f"{name}: {_length(own)}; {_size(own)}" for name, own in sources])]
    if len(contexts := result["by_context_length"]) > 1:
        lines += [f"  context up to {group['up_to']:,}: {_length(group)}; {_size(group)}" for group in contexts]

    by_slot = {"accepted by position": result["by_position"]}
    if result["trees"]:  # only a tree can use the drafter's second and later choices
        by_slot |= {f"top-{k} accuracy": shares for k, shares in result["top_k_accuracy"].items()}
    for label, shares in by_slot.items():
        cells = [f"{slot}: {share:.1%}" for slot, share in enumerate(shares, 1) if share is not None]
        lines.append(f"{label:<20}  {'  '.join(cells)}")
    if result["loss"] is not None:
        lines.append(f"loss {result['loss']:.3f} nats a slot")
    if result["temperature"] is not None:
        lines.append(f"answered at temperature {result['temperature']:g}")
    lines.append(_MEANING_BY_ANSWERS["control" if result["control"] else result["answers"]])

    if "predicted" in result:
        rows = [("concurrency", "speculative tokens", "acceptance length", "step cost", "predicted speed-up", "")]
        for row in result["predicted"]:
            counts = (str(row["concurrency"]), str(row["speculative_tokens"]))
            figures = (f"{row['acceptance_length']:.3f}", f"{row['step_cost']:.2f}", f"{row['speed_up']:.2f}")
            verdict = "best" if row["speed_up"] > 1 else "best, but slower than no drafter"
            rows.append((*counts, *figures, verdict if row in result["best"] else ""))
        lines += ["", aligned(rows), "This assumes that:", *(f"  {text}" for text in result["assumptions"])]
    return printable("\n".join(lines))


def _size(group: Values) -> str:
    documents, conversations = group["documents"], group["conversations"]
    return f"{documents:,} documents" + (f" of {conversations:,} conversations" if conversations < documents else "")


def _length(result: Values) -> str:
    """An acceptance length with its interval, and the speed-up if one was estimated."""
    text = f"{result['acceptance_length']:.3f}"
    text += " (95% interval {:.3f} to {:.3f})".format(*result["interval"]) if result["interval"] else " (no interval)"
    if result.get("speed_up"):
        text += f", an estimated {result['speed_up']:.2f} times plain decoding's speed"
    return text


def readable_bench(result: Values) -> str:
    """result: that of `bench`."""
    speeds = [
        ["concurrency", "method", "tokens", "tokens/s", "speed-up", "95% interval", "acceptance", "outputs differ"]
    ]
    needs = [["concurrency", "depth", "block size", "step cost", "to break even", "to double"]]
    for row in result["results"]:
        if row["method"] == "untrained":
            sizes = (row["concurrency"], row["shape"]["num_draft_layers"], row["speculative_tokens"] + 1)
            needed = (f"{row[key]:.2f}" if row[key] else "out of reach" for key in ("break_even", "to_double"))
            needs.append([*map(str, sizes), f"{row['step_cost']:.2f}", *needed])
        else:
            drafts = row["method"] != "none"
            setup = (str(row["concurrency"]), row["method"], str(row["speculative_tokens"] or ""))
            speed = (f"{row['tokens_per_second']:,.1f}", f"{row['speed_up']:.2f}")
            interval = "{:.2f} to {:.2f}".format(*row["interval"]) if drafts and row["interval"] else ""
            differ = f"{row['different_outputs']} of {row['prompts']}" if drafts else ""
            speeds.append([*setup, *speed, interval, f"{row['acceptance_length']:.2f}", differ])
    is_untrained = len(needs) > 1

    paragraphs = [
        f"{result['model']} in {result['engine']} {result['engine_version']}, greedy, with prompts of about "
        f"{result['prompt_tokens']:,} tokens and answers of {result['answer_tokens']:,}",
        aligned(speeds),
    ]
    if is_untrained:
        paragraphs += ["The acceptance length that a DFlash drafter of each shape needs:", aligned(needs)]

    for best in result["best"]:
        verdict = "decoding without a drafter is fastest"
        if best["method"] != "none":
            verdict = f"{best['method']} with {best['speculative_tokens']} speculative tokens is fastest, "
            verdict += f"at {best['speed_up']:.2f} times the speed without a drafter"
            if not best["interval"] or best["interval"][0] <= 1:
                verdict += ", but that gain is within the noise"
        opening = "Until a drafter is trained, at" if is_untrained else "At"
        paragraphs.append(f"{opening} concurrency {best['concurrency']}, {verdict}:\n  {best['command']}")

    if result["stops_paying_at"] is not None:
        paragraphs.append(f"This drafter does not pay at concurrency {result['stops_paying_at']}.")
    return printable("\n\n".join(paragraphs))
