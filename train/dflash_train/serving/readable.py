"""The result of `dflash-train bench` as text for a person: a table, and what to do."""

from typing import Any

from dflash_shared.terminal import aligned, printable
from dflash_train.formats.costs import NO_DRAFTER, UNTRAINED

Values = dict[str, Any]


def readable_bench(result: Values) -> str:
    """result: what `--json` would print."""
    served = [row for row in result["results"] if row["method"] != UNTRAINED]
    untrained = [row for row in result["results"] if row["method"] == UNTRAINED]
    paragraphs = [
        f"{result['model']} in {result['engine']} {result['engine_version']}, greedy, with prompts of about "
        f"{result['prompt_tokens']:,} tokens and answers of {result['answer_tokens']:,}",
        _speeds(served),
    ]
    if any(row["different_outputs"] for row in served):
        paragraphs.append("An output can differ from the one without a drafter where two tokens nearly tie.")
    if untrained:
        paragraphs += ["The acceptance length that a DFlash drafter of each shape needs:", _needs(untrained)]
    paragraphs += [_advice(best, "Until a drafter is trained, at" if untrained else "At") for best in result["best"]]
    if result["stops_paying_at"] is not None:
        paragraphs.append(f"This drafter does not pay at concurrency {result['stops_paying_at']}.")
    elif not untrained:
        highest = result["best"][-1]["concurrency"]
        ours = [row for row in served if row["shape"] and row["concurrency"] == highest]
        gain = "still pays" if any(map(_is_clear_gain, ours)) else "has no clear gain"
        paragraphs.append(f"This drafter {gain} at concurrency {highest}, the highest that was timed.")
    return printable("\n\n".join(paragraphs))


def _speeds(results: list[Values]) -> str:
    rows = [("concurrency", "method", "tokens", "tokens/s", "speed-up", "95% interval", "acceptance", "outputs differ")]
    for row in results:
        drafts = row["method"] != NO_DRAFTER
        rows.append(
            (
                str(row["concurrency"]),
                row["method"],
                str(row["speculative_tokens"] or ""),
                f"{row['tokens_per_second']:,.1f}",
                f"{row['speed_up']:.2f}",
                "{:.2f} to {:.2f}".format(*row["interval"]) if drafts and row["interval"] else "",
                f"{row['acceptance_length']:.2f}",
                f"{row['different_outputs']} of {row['prompts']}" if drafts else "",
            )
        )
    return aligned(rows)


def _needs(results: list[Values]) -> str:
    rows: list[tuple[str, ...]] = [("concurrency", "depth", "block size", "step cost", "to break even", "to double")]
    for row in results:
        sizes = (row["concurrency"], row["shape"]["num_draft_layers"], row["speculative_tokens"] + 1)
        needs = (f"{row[key]:.2f}" if row[key] else "out of reach" for key in ("break_even", "to_double"))
        rows.append((*map(str, sizes), f"{row['step_cost']:.2f}", *needs))
    return aligned(rows)


def _is_clear_gain(row: Values) -> bool:
    return bool(row["interval"]) and row["interval"][0] > 1


def _advice(best: Values, opening: str) -> str:
    verdict = "decoding without a drafter is fastest"
    if best["method"] != NO_DRAFTER:
        verdict = (
            f"{best['method']} with {best['speculative_tokens']} speculative tokens is fastest, "
            f"at {best['speed_up']:.2f} times the speed without a drafter"
        )
        if not _is_clear_gain(best):
            verdict += ", but that gain is within the noise"
    return f"{opening} concurrency {best['concurrency']}, {verdict}:\n  {best['command']}"
