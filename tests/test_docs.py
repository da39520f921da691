"""The docs' links lead somewhere, and their commands run."""

import re
import shlex

import pytest
import typer

import reference
from dflash_shared import open_store
from dflash_shared.settings import read_toml
from dflash_train.sweep.plan import read_sweep
from support.helpers import (
    REAL_MODEL,
    ROOT,
    SMALL_DRAFTER,
    arguments,
    extract,
    read_lines,
    token_rows,
    train,
    write_rows,
)

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *DOCS]
PROGRAMS = {"dflash-extract": extract, "dflash-train": train}
GUIDES = ("data", "extraction", "training", "evaluation", "serving")

# A guide's command with one of these words needs an engine, or inputs that the test lacks, so it is only parsed.
ONLY_PARSED = {"--server", "vllm", "bench", "--costs", "--add-store", "--from-checkpoint"}
ONLY_PARSED |= {"long.jsonl", "sample", "live", "pruned", "hf://datasets/OWNER/NAME"}


def text_of(name):
    return (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")


def section_of(name, heading):
    """Return the text under one of a page's headings, as far as the next heading."""
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", text_of(name), re.M | re.S)[1]


def commands_in(text):
    """Return the words of each of our commands in the text's shell blocks, including those that torchrun starts."""
    shell = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)).replace("\\\n", "")
    lines = re.findall(r"^(?:.*torchrun \S+ )?(?:vllm-env/bin/)?(dflash-.*?)(?: &&)?$", shell, re.M)
    assert lines
    return [shlex.split(line, comments=True) for line in lines]


def heading_ids(page):
    """Return the ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_commands(commands, target):
    """Run the commands in order, in the working folder, with a tiny target and less work."""
    less_work = {
        ("dflash-extract", "generate"): arguments(limit=12),
        ("dflash-train", "run"): arguments(steps=2, **SMALL_DRAFTER),
    }
    stand_ins = {REAL_MODEL: target, "TARGET": target, "DRAFTER": "run"}
    for program, command, *words in commands:
        words = [stand_ins.get(word, word.replace("docs/", f"{ROOT}/docs/")) for word in words]
        PROGRAMS[program](command, *words, *less_work.get((program, command), []))


def test_the_reference_is_what_make_reference_writes():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists()
        if heading:
            assert heading_ids(linked).count(heading) == 1, f"{path}#{heading}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == [page.name for page in DOCS]


def test_every_command_parses():
    manual = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *DOCS])
    groups = {name: typer.main.get_command(program.app) for name, program in PROGRAMS.items()}
    for program, command, *words in commands_in(manual):
        groups[program].commands[command].make_context(command, words)


@pytest.mark.slow
def test_the_quick_start_runs(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(commands_in(text_of("quick-start")), target)
    assert len(list(open_store("store").documents())) == 12
    assert (tmp_path / "drafter/model.safetensors").is_file()


@pytest.mark.slow
def test_the_guides_commands_run_in_order_and_their_keys_are_described(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guides = "".join(text_of(name) for name in GUIDES).replace(section_of("evaluation", "Standard benchmarks"), "")
    run_commands([words for words in commands_in(guides) if ONLY_PARSED.isdisjoint(words)], target)
    assert len(list(open_store("store").documents())) > 12  # the answers, and what was appended
    assert (tmp_path / "drafter/model.safetensors").is_file()
    exec(re.search(r"```python\n(.*?)```", text_of("python"), re.S)[1], {})

    described = set(re.findall(r"`(\w+)`", guides))
    assert set(read_lines(tmp_path / "run/metrics.jsonl")[-1]) <= described
    assert set(train.json("eval", "drafter", store="store")) <= described
    report_row = train.json("report", "sweep")["rows"][0]
    assert {re.sub("_low|_high", "", key) for key in report_row} <= described

    run_commands([words for words in commands_in(text_of("sharing")) if ONLY_PARSED.isdisjoint(words)], target)
    assert [len(open_store(name)) for name in ("subset", "store", "public")] == [10, 12, 12]
    assert (tmp_path / "public/README.md").is_file()


@pytest.mark.slow
def test_the_recipes_comparison_of_codecs_runs(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "pilot.jsonl", token_rows(30))
    section = section_of("recipe", "Try a smaller store")
    *make_stores, sweep, _report = commands_in(
        section.replace("--engine vllm --model Qwen/Qwen3.6-27B-FP8", "--model TARGET")
    )
    run_commands(make_stores, target)
    planned = train("sweep", ROOT / sweep[2], out="sweep", dry_run=True)
    assert planned.count("to do") == 15


@pytest.mark.slow
def test_the_benchmark_table_has_a_line_for_each_data_set(target, learned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = {
        "GSM8K": {"question": "2 + 2?", "answer": "4"},
        "MATH-500": {"problem": "x + 1 = 3", "solution": "So x is 2.", "answer": "2", "subject": "Algebra", "level": 1},
        "HumanEval": {"task_id": "t", "prompt": "def f():", "canonical_solution": "pass", "test": "f()"},
        "MBPP": {"task_id": 1, "prompt": "Sort a list.", "code": "sorted(x)", "test_list": ["assert f()"]},
        "MT-Bench": {"category": "writing", "prompt": ["A poem.", "Shorter."], "reference": [], "prompt_id": 1},
    }
    guide = section_of("evaluation", "Standard benchmarks")
    guide = guide.replace("DRAFTER", str(learned)).replace("--temperature 0", "--max-new-tokens 8")
    for name, row in rows.items():
        guide = re.sub(f"{name}=\\S+", f"{name}={write_rows(tmp_path / f'set-{name}.jsonl', [row])}", guide)
    run_commands(commands_in(guide), target)
    assert list(train.json("eval", learned, store="bench-0")["by_source"]) == list(rows)


def test_the_sweep_files_are_valid():
    studies = [file for file in (ROOT / "docs/studies").glob("*.toml") if file.stem not in ("bed", "served")]
    assert studies
    for file in [*studies, ROOT / "docs/examples/demo-sweep.toml"]:
        assert len(read_sweep(str(file)).variants) > 1


def test_best_toml_is_what_the_study_measured():
    variants = read_sweep(str(ROOT / "docs/studies/recipe.toml")).variants
    (measured,) = [variant.changes for variant in variants if variant.name == "DSpark"]
    # The study's block is one shorter only so that every kind drafts four tokens.
    assert measured == read_toml(str(ROOT / "docs/examples/best.toml")) | {"block_size": 4}
