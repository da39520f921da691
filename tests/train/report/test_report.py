import csv
import json
import math
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from dflash_shared.storage.location import Location
from dflash_train.evaluation.scores import TOP_K
from dflash_train.report.gather import gather
from dflash_train.report.write import charts
from dflash_train.sweep.folder import PlannedRun, PlannedVariant, SweepInfo
from support.helpers import SMALL_DRAFTER, read_lines, train, write_rows
from support.simulation import simulated

MARKUP, FORMULA = '</title><script>document.title="ran"</script><b>[red]x', "=1+1;@SUM(A1)"


@pytest.fixture
def sweep(run, tmp_path):
    """Its scores are as an earlier release wrote them, without conversations or source names."""
    run_file = run / "run.json"
    effects = {"base": 0, MARKUP: 0.4, FORMULA: -0.4, "same": 0}
    tokens, steps = simulated(np.random.default_rng(1), effects.values(), by_seed=0.002)
    variants = []
    for number, name in enumerate(effects):
        runs = [PlannedRun(seed=n, name=f"{number}-{n}", steps=20, scores=f"{number}-{n}.json") for n in range(3)]
        variants.append(PlannedVariant(name=name, changes=name, drafter="dflash", runs=runs))
        for run, own in zip(runs, steps[number], strict=True):
            slots = {
                "reached": [9, 9],
                "accepted": [5, 2],
                "sampled": [4, 4],
                "within_top": dict.fromkeys(TOP_K, (1, 1)),
            }
            documents = [
                {"source": (MARKUP, FORMULA)[n % 2], "tokens": a, "steps": b, "tree_steps": {8: b - 5}, "loss": b}
                | slots
                for n, (a, b) in enumerate(zip(tokens.tolist(), own.tolist(), strict=True))
            ]
            (tmp_path / run.scores).write_text(json.dumps({"format_version": 1, "documents": documents}))
            (tmp_path / run.folder).mkdir(parents=True)
            shutil.copy(run_file, tmp_path / run.folder)
            lines = [json.dumps({"step": step, "loss": 9 / step, "noise": 0.1, "seconds": 30}) for step in (1, 20)]
            (tmp_path / run.folder / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 3']))
    info = SweepInfo(baseline="base", judged_on=MARKUP, variants=variants, stores=[], known={})
    (tmp_path / "sweep.json").write_text(info.model_dump_json())
    return tmp_path


def test_verdicts_follow_the_effects_and_the_baseline_can_be_changed(sweep):
    def verdicts(measure, **flags):
        rows = train.json("report", sweep, **flags)["rows"]
        return [row["verdict"] for row in rows if (row["measure"], row["source"]) == (measure, None)]

    for measure in ("acceptance length", "acceptance length, tree of 8", "loss"):
        assert verdicts(measure) == ["baseline", "better", "worse", "no clear difference"]
    assert verdicts("acceptance length", baseline=MARKUP) == ["worse", "baseline", "worse", "worse"]
    for seed in (0, 2):
        (sweep / f"1-{seed}.json").unlink()
    assert verdicts("acceptance length")[1] == "better on one seed"
    assert "choose among base" in train.refusal("report", sweep, baseline="other")
    (sweep / "1-1.json").write_text("{")
    assert "1-1.json is damaged" in train.refusal("report", sweep)


def test_names_stay_text_in_the_table_and_the_spreadsheet(sweep):
    assert MARKUP in train("report", sweep)
    with (sweep / "report.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert {row["variant"] for row in rows} == {"base", MARKUP, f"'{FORMULA}", "same"}
    assert not any(cell.startswith("=") for row in rows for cell in row.values() if isinstance(cell, str))
    assert rows[2]["difference"] == pytest.approx(-0.4, abs=0.05) and rows[2]["train_seconds"] == 60


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= set(dict(attributes))

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.slow
def test_the_page_stands_alone_and_shows_names_as_text_in_a_browser(sweep, tmp_path_factory):
    train("report", sweep)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{each}" for each in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path_factory.mktemp('profile')}", (sweep / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert "script" not in page.tags and page.tags.count("b") == 1 and not page.attributes & {"src", "href"}
    assert {MARKUP, FORMULA, "no clear difference"} <= set(page.texts)
    assert page.tags.count("polyline") == 3 * 4


def test_a_single_run_is_reported_from_its_last_validation(run, tmp_path):
    row = train.json("report", run, out=tmp_path)["rows"][0]
    assert row["value"] == pytest.approx(read_lines(run / "metrics.jsonl")[-1]["val_acceptance_length"])
    assert "Noise level" in (tmp_path / "report.html").read_text(encoding="utf-8")
    early = tmp_path / "early"
    early.mkdir()
    assert "no sweep or run" in train.refusal("report", early)
    shutil.copy(run / "run.json", early)
    assert "not started" in train("report", early)


@pytest.mark.slow
def test_the_noise_chart_shows_the_logged_levels(store, tmp_path, no_estimate):
    def noise_chart(run):
        (chart,) = [chart for chart in charts(gather(Location(run)), []) if chart.title.startswith("Noise")]
        return chart

    flags = SMALL_DRAFTER | {"store": store.path, "steps": 20, "noise_start": 0.5, "noise_warmup": 0.2, "eval_every": 0}
    train("run", out=tmp_path / "dense", log_every=1, **flags)
    chart = noise_chart(tmp_path / "dense")
    (bottom, lowest), (top, highest) = chart.y_ticks[0], chart.y_ticks[-1]
    assert (lowest, highest) == ("0", "0.5")
    drawn = [0.5 * (bottom - y) / (bottom - top) for _, y in chart.curves[0]]
    assert drawn == pytest.approx([line["noise"] for line in read_lines(tmp_path / "dense/metrics.jsonl")], abs=1e-3)


def diverge_as_released(sweep, name):
    """Leave what an earlier release did of a run whose outputs were NaN."""
    scores = json.loads((sweep / f"{name}.json").read_text())
    scores["documents"][-1]["loss"] = None
    (sweep / f"{name}.json").write_text(json.dumps(scores))
    lines = [{"step": 1, "loss": 1e30}, {"step": 20, "val_loss": math.nan, "val_acceptance_length": 7.4}]
    write_rows(sweep / "runs" / name / "metrics.jsonl", lines)


def test_a_variant_that_diverged_in_an_earlier_release_is_named_and_the_others_are_reported(sweep):
    before = train.json("report", sweep)["rows"]
    for name in ("1-0", "1-1", "1-2", "3-1"):
        diverge_as_released(sweep, name)
    rows = json.loads(train("report", sweep, json=True), parse_constant=pytest.fail)["rows"]
    assert (rows[0], rows[2]) == (before[0], before[2])
    assert {(row["value"], row["verdict"]) for row in rows[1::4]} == {(None, "failed")}
    assert rows[3]["seeds"] == 2 and rows[3]["failures"].startswith("seed 1: the drafter's outputs are not finite")

    assert "same, seed 1: failed: the drafter's outputs" in train("report", sweep)
    assert "seed 1: the drafter's outputs" in (sweep / "report.csv").read_text(encoding="utf-8")
    page = Page((sweep / "report.html").read_text(encoding="utf-8"))
    assert page.texts.count("Failed:") == 4 and "script" not in page.tags
    assert not any("e+" in text for text in page.texts), "the diverged loss set an axis"
    assert train.json("report", sweep, baseline=MARKUP)["rows"][0]["verdict"] == "the baseline failed"


def test_a_released_run_with_a_bare_nan_is_reported_without_its_false_score(run, sweep):
    diverge_as_released(sweep, "0-0")
    folder = sweep / "runs" / "0-0"
    shutil.copy(run / "run.json", folder)
    scores = json.loads((sweep / "0-0.json").read_text()) | {"step": 20}
    (folder / "validation.json").write_text(json.dumps(scores))
    assert "failed: the drafter's outputs are not finite" in train("report", folder)
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "Training loss" in page and "Validation acceptance length" not in page


def test_a_changed_digit_in_the_runs_description_is_refused(run, tmp_path):
    (tmp_path / "run.json").write_text((run / "run.json").read_text().replace('"steps": 4', '"steps": 5'))
    assert "run.json is damaged" in train.refusal("report", tmp_path)
