"""How `make gpu-check` treats its stages. Small programs stand in for them."""

import json
import os
import subprocess
import sys

import pytest
from filelock import FileLock

from bench import gpu_check
from bench.gpu_check import Stage, run_stages


def stage(name, program, **traits):
    return Stage(name, ["-c", program], **traits)


def summary_of(stages, out):
    run_stages(stages, os.environ, out)
    return json.loads((out / "summary.json").read_text())


def test_every_kind_of_failure_is_recorded_and_the_later_stages_still_run(tmp_path):
    stages = [
        stage("crash", "raise SystemExit('no kernel')"),
        stage("hang", "import time; time.sleep(600)", seconds=0.1),
        stage("peer", """print('{"trainer": "specforge", "failed": "OutOfMemoryError"}')""", gives_figures=True),
        stage("silent", "print('{not json')", gives_figures=True),
        stage("good", """print('a warning'); print('{"share": 0.5}')""", gives_figures=True),
    ]
    summary = summary_of(stages, tmp_path)
    assert {name: each["failure"] for name, each in summary.items()} == {
        "crash": "it ended with status 1",
        "hang": "it ran out of its 0 s; repeat it, since what it compiled is kept",
        "peer": "one of its trainers failed",
        "silent": "it gave no figures",
        "good": None,
    }
    assert summary["good"]["figures"] == [{"share": 0.5}]
    assert (tmp_path / "crash.log").read_text() == "no kernel\n"


def test_nothing_runs_after_an_essential_stage_that_fails(tmp_path):
    stages = [stage("machine", "raise SystemExit(1)", is_essential=True), stage("step", "pass")]
    assert list(summary_of(stages, tmp_path)) == ["machine"]


def test_a_stages_children_do_not_outlive_it(tmp_path):
    lock = tmp_path / "device.lock"
    program = f"import fcntl, os, time; held = open({str(lock)!r}, 'w'); fcntl.flock(held, fcntl.LOCK_EX)\n"
    program += "if os.fork() == 0: time.sleep(600)"
    assert summary_of([stage("leaky", program)], tmp_path)["leaky"]["failure"] is None
    with FileLock(lock, timeout=60):  # which the child holds while it lives
        pass


def test_a_wheel_that_cannot_be_installed_fails_the_whole_check(tmp_path):
    (tmp_path / "broken-1.0-py3-none-any.whl").write_text("cut short")
    command = [sys.executable, gpu_check.__file__, "--rehearse", "--wheels", tmp_path, "--out", tmp_path / "out"]
    finished = subprocess.run([*command, "--cache", tmp_path / "cache"], capture_output=True, text=True)
    assert finished.returncode == 1
    assert "broken" in finished.stdout
    assert sorted(os.listdir(tmp_path / "out")) == ["install.log", "summary.json"]
    assert not list(tmp_path.glob("cache/site-*"))  # or the next call would skip the installation


def test_a_later_call_adds_its_stages_to_the_summary(tmp_path):
    summary_of([stage("step", "raise SystemExit(1)"), stage("values", "pass")], tmp_path)
    summary = summary_of([stage("step", "pass")], tmp_path)
    assert {name: each["failure"] for name, each in summary.items()} == {"step": None, "values": None}


def test_a_figure_is_printed_while_its_stage_still_runs(tmp_path, monkeypatch):
    seen = tmp_path / "seen"
    monkeypatch.setattr(gpu_check, "print", lambda text, **_: "share" in text and seen.touch(), raising=False)
    program = """import os, time; print('{"share": 1}', flush=True)\n"""
    program += f"while not os.path.exists({str(seen)!r}): time.sleep(0.05)"
    assert summary_of([stage("step", program, gives_figures=True, seconds=60)], tmp_path)["step"]["failure"] is None


@pytest.mark.parametrize(
    ("named", "installed", "used"),
    [("", {"torch"}, ""), ("", {"torch", "vllm"}, sys.executable), ("other/python", {"torch", "vllm"}, "other/python")],
    ids=["absent", "installed", "named"],
)
def test_the_tests_that_need_vllm_are_included_when_it_is_there(named, installed, used, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PYTHON", named)
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: name if name in installed else None)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    assert gpu_check.parse_options().stages[-1] == ("vllm" if used else "extraction")
    assert gpu_check.environment(tmp_path, tmp_path, rehearse=False)["VLLM_PYTHON"] == used


@pytest.mark.parametrize(
    ("words", "cure"),
    [(["steps"], "choose among links, train-tests"), (["--wheels=none"], "gpu-wheels"), (["vllm"], "VLLM_PYTHON=")],
)
def test_bad_options_are_refused_with_their_cure(words, cure, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "vllm_python", lambda: "")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", *words])
    with pytest.raises(SystemExit):
        gpu_check.parse_options()
    assert cure in capsys.readouterr().err
