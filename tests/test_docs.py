import re
import shlex

import pytest

import reference
from dflash_shared import open_store
from helpers import ROOT, SMALL_DRAFTER, arguments, extract, read_lines, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_what_make_reference_writes():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / file).read_text(encoding="utf-8")
        headings = [each.lower().replace(" ", "-") for each in re.findall(r"^#+ (.*)", text, re.M)]
        assert not heading or heading in headings


def test_the_manuals_commands_run_in_order(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A tiny target stands in, on less work.
    smaller = {"generate": arguments(limit=12), "dflash-train run": arguments(steps=2, **SMALL_DRAFTER)}
    text = "".join(
        (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
        for name in ("data", "answers", "store", "training", "evaluation")
    )
    for line in re.findall(r"^dflash-.*", text.replace("\\\n", ""), re.M):
        program, *words = shlex.split(line)
        words = [target if "SmolLM2" in word else ROOT / word if word.startswith("docs/") else word for word in words]
        words += next((flags for name, flags in smaller.items() if name in line), [])
        {"dflash-extract": extract, "dflash-train": train}[program](*words)
    assert len(list(open_store("store").documents())) == 12
    assert (tmp_path / "drafter/model.safetensors").is_file()

    manual = set(re.findall(r"`(\w+)`", text))
    assert set(read_lines(tmp_path / "run/metrics.jsonl")[-1]) <= manual
    assert set(train.json("eval", "drafter", store="store")) <= manual
