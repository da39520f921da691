"""Opens the sweeps and scores of earlier releases, so that no other code needs to know of them.

Each function takes and returns plain JSON values.
"""

from typing import Any

from dflash_shared.settings import shown
from dflash_shared.terminal import note
from dflash_shared.upgrade import CHANGED_DEFAULTS, upgraded_settings, was_uncorrected

Values = dict[str, Any]


def upgraded_scores(scores: Values) -> Values:
    """scores: the content of a run's `validation.json`, or of a file in a sweep's `scores/`."""
    # Earlier releases scored a drafter whose outputs were NaN. Only a loss of null shows that.
    if any(document["loss"] is None for document in scores["documents"]):
        return scores | {"documents": [], "diverged": "the drafter's outputs are not finite; lower --lr"}
    # They knew no source names, and took each document for a conversation of its own.
    documents = [{"conversation": -1 - n, "source_name": ""} | each for n, each in enumerate(scores["documents"])]
    return scores | {"documents": documents}


def earlier_sweep_runs(known: dict[str, Values]) -> dict[str, Values]:
    """Pick the runs that an earlier release planned out of `known` in `sweep.json`. A corrected twin comes first."""
    earlier = [name for name, run in known.items() if upgraded_settings(run["settings"]) != run["settings"]]
    return {name: known[name] for name in sorted(earlier, key=lambda name: was_uncorrected(known[name]["settings"]))}


def match_earlier_run(earlier: dict[str, Values], wanted: Values, given: set[str]) -> tuple[str, Values] | None:
    """Find the earlier run with the identity `wanted`. Return its name, and its settings that are not today's defaults.

    A setting that is newer than that run, or whose default is, counts only if it is `given` in the sweep file.
    """
    today = wanted["settings"]
    for name, run in earlier.items():
        settings = upgraded_settings(run["settings"])
        newer = settings.keys() - run["settings"].keys()
        newer |= {key for key, change in CHANGED_DEFAULTS.items() if (settings[key], today[key]) == change}
        if run | {"settings": settings | {key: today[key] for key in newer - given}} == wanted:
            return name, {key: value for key, value in settings.items() if today[key] != value}
    return None


def warn_of_earlier_runs(earlier: dict[str, Values], kept_by_run: dict[str, Values]) -> None:
    """kept_by_run: what `match_earlier_run` found. Those runs may not be comparable with new ones."""
    if kept := {key: value for settings in kept_by_run.values() for key, value in settings.items()}:
        listed = " ".join(f"{key}={shown(value)}" for key, value in kept.items())
        note(f"warning: runs that an earlier release planned keep {listed}; put that under [base] for new runs too")
    if any(was_uncorrected(earlier[name]["settings"]) for name in kept_by_run):
        note("warning: some runs began with the biased sampled softmax; to compare new runs, sweep into another --out")
