import re
import shlex

import pytest
import typer

import reference
from dflash_shared import open_store
from dflash_train.sweep.file import read_sweep
from support.helpers import REAL_MODEL, ROOT, SMALL_DRAFTER, arguments, extract, read_lines, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_what_make_reference_writes():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / file).read_text(encoding="utf-8")
        headings = [each.lower().replace(" ", "-") for each in re.findall(r"^#+ (.*)", text, re.M)]
        assert not heading or heading in headings


def commands_in(*pages):
    text = "".join((ROOT / f"docs/{name}.md").read_text(encoding="utf-8") for name in pages)
    return text, [
        shlex.split(line, comments=True) for line in re.findall(r"^dflash-.*", text.replace("\\\n", ""), re.M)
    ]


@pytest.mark.parametrize(
    "pages",
    [["quick-start"], ["data", "answers", "store", "training", "evaluation", "drafters", "ablations", "serving"]],
)
def test_the_manuals_commands_run_in_order(pages, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A tiny target stands in, on less work.
    smaller = {"dflash-extract generate": arguments(limit=12), "dflash-train run": arguments(steps=2, **SMALL_DRAFTER)}
    stand_ins = {REAL_MODEL: target, "TARGET": target, "DRAFTER": "drafter"}
    text, commands = commands_in(*pages)
    for program, *words in commands:
        words = [ROOT / word if word.startswith("docs/") else stand_ins.get(word, word) for word in words]
        {"dflash-extract": extract, "dflash-train": train}[program](*words, *smaller.get(f"{program} {words[0]}", []))
    assert len(list(open_store("store").documents())) == 12
    assert (tmp_path / "drafter/model.safetensors").is_file()
    if "ablations" in pages:
        manual = set(re.findall(r"`(\w+)`", text))
        assert set(read_lines(tmp_path / "run/metrics.jsonl")[-1]) <= manual
        assert set(train.json("eval", "drafter", store="store")) <= manual
        assert {re.sub("_low|_high", "", key) for key in train.json("report", "sweep")["rows"][0]} <= manual


def test_the_recipes_commands_parse_and_the_studies_are_valid():
    for program, name, *words in commands_in("recipe")[1]:
        app = {"dflash-extract": extract, "dflash-train": train}[program].app
        typer.main.get_command(app).commands[name].make_context(name, words)
    studies = [file for file in (ROOT / "docs/studies").glob("*.toml") if file.name != "base.toml"]
    assert studies and all(len(read_sweep(str(file)).variants) > 1 for file in studies)
