"""Child processes, as the new interpreters that they really are."""

import operator
import os
import signal
import sys
import time
from functools import partial

import psutil
import pytest

from dflash_shared.elastic import MAX_RESTARTS, ElasticWorkers
from dflash_shared.errors import DFlashError
from dflash_shared.processes import Task, end_now, how_it_ended, launched_rank, require_one_launcher
from dflash_shared.settings import require_version
from dflash_shared.storage.s3 import OUTAGE_SECONDS
from dflash_shared.timeouts import allowing_for_s3
from support.processes import die_at_sigterm, fail_in_the_first_attempts, return_and_never_exit, start_a_sleeping_child

SLEEP = partial(time.sleep, 600)
DIE = partial(signal.raise_signal, signal.SIGKILL)


def finished(work, **environment):
    """Return a child's exit status, result, errors and output."""
    with Task(work, environment) as task, task.start() as child:
        output = child.stdout.read()
        return child.wait(), task.result(), task.take_errors(), output


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_result_comes_back_though_no_pipe_could_hold_it():
    assert finished(partial(bytes, 5_000_000)) == (0, bytes(5_000_000), [], "")


def test_a_users_error_comes_back_and_nothing_is_printed(tmp_path):
    status, _, [error], output = finished(partial(require_version, 2, 1, "a file"))
    assert (status, output) == (1, "")
    assert isinstance(error, DFlashError) and str(error).startswith("a file has format version 2")

    _, _, [error], _ = finished((tmp_path / "missing").read_bytes)
    assert isinstance(error, FileNotFoundError) and error.filename == str(tmp_path / "missing")


def test_a_bug_prints_its_traceback():
    status, _, errors, output = finished(partial(operator.truediv, 1, 0))
    assert (status, errors) == (1, [])
    assert output.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize(
    ("work", "words"), [(DIE, "was killed by SIGKILL"), (partial(os._exit, 3), "exited with status 3")]
)
def test_a_crash_is_named(work, words):
    assert how_it_ended(finished(work)[0]) == words


def test_a_child_starts_with_our_environment_and_its_own_additions(monkeypatch):
    monkeypatch.setenv("INHERITED", "ours")
    monkeypatch.setenv("REPLACED", "ours")
    assert finished(partial(os.path.expandvars, "$INHERITED $REPLACED"), REPLACED="its own")[1] == "ours its own"
    # Python reads this one only as it starts, as OpenMP does its own.
    assert finished(partial(eval, "__debug__"), PYTHONOPTIMIZE="1")[1] is False


def test_a_file_in_the_working_folder_does_not_replace_a_module(tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [folder for folder in sys.path if folder])  # as under a console script
    assert finished(os.getcwd)[1] == str(tmp_path)


def test_no_child_outlives_the_block():
    with pytest.raises(KeyError), Task(SLEEP, {}) as task:
        child = task.start()
        time.sleep(0.2)
        raise KeyError
    with child:
        assert child.wait(60) == -signal.SIGKILL


def test_a_child_ends_when_its_parent_is_killed():
    with Task(start_a_sleeping_child, {}) as task, task.start() as child:
        grandchild = int(child.stdout.readline())
        child.kill()
    while not is_gone(grandchild):
        time.sleep(0.01)


def test_workers_are_restarted_together_and_the_one_that_died_is_named(capfd):
    handlers = [signal.getsignal(number) for number in signal.Signals]
    with ElasticWorkers(partial(fail_in_the_first_attempts, 2, DIE), count=2, threads=1) as workers:
        assert workers.result(600) == "attempt 2"
    warnings = capfd.readouterr().err.splitlines()
    assert len(warnings) == 2
    assert all(line.startswith("warning: worker 1 (process") and "SIGKILL; restarting" in line for line in warnings)
    assert [signal.getsignal(number) for number in signal.Signals] == handlers


@pytest.mark.parametrize(
    ("fault", "restarts", "told"),
    [
        (DIE, MAX_RESTARTS, r"^worker 1 \(.*\) was killed by SIGKILL"),
        (partial(end_now, DFlashError("bad input")), 0, "^bad input$"),
    ],
)
def test_restarts_are_limited_and_a_users_error_gets_none(fault, restarts, told):
    with ElasticWorkers(partial(fail_in_the_first_attempts, 99, fault), count=2, threads=1) as workers:
        with pytest.raises(DFlashError, match=told):
            workers.result(600)
        assert workers.restarts == restarts


def test_a_stop_that_comes_before_the_workers_have_started_reaches_them():
    workers = ElasticWorkers(SLEEP, count=2, threads=1)
    workers.ask_to_stop()
    with workers, pytest.raises(KeyboardInterrupt):
        workers.result(600)


def test_a_crash_after_a_stop_is_no_clean_interrupt(tmp_path):
    with ElasticWorkers(partial(die_at_sigterm, tmp_path / "ready"), count=1, threads=1) as workers:
        while not (tmp_path / "ready").exists():
            time.sleep(0.01)
        workers.ask_to_stop()
        with pytest.raises(DFlashError, match="killed by SIGKILL"):
            workers.result(600)


@pytest.mark.slow
def test_a_lone_frozen_worker_is_named_and_one_that_hangs_at_exit_has_succeeded(monkeypatch):
    monkeypatch.setattr("dflash_shared.elastic.GRACE_SECONDS", 3)
    frozen = ElasticWorkers(partial(signal.raise_signal, signal.SIGSTOP), count=1, threads=1)
    with frozen, pytest.raises(DFlashError, match=r"^worker 0 \(process \d+ .* made no progress"):
        frozen.result(1)
    with ElasticWorkers(return_and_never_exit, count=1, threads=1) as workers:
        assert workers.result(600) == "done"


@pytest.mark.parametrize(
    ("given", "paths", "expected"), [(600, ["a", "s3://b/c"], 1800), (600, ["a"], 600), (15, ["s3://b/c"], 15)]
)
def test_the_default_timeout_outlasts_the_retries_of_s3(given, paths, expected):
    assert allowing_for_s3(given, paths) == expected
    assert allowing_for_s3(600, ["s3://b/c"]) > OUTAGE_SECONDS


def test_the_agent_listens_only_on_loopback_and_no_worker_outlives_it():
    others = set(psutil.Process().children())
    ports = set(psutil.Process().net_connections())
    with ElasticWorkers(SLEEP, count=2, threads=1):
        while len(started := set(psutil.Process().children()) - others) < 2:
            time.sleep(0.01)
        opened = set(psutil.Process().net_connections()) - ports
        assert {each.laddr.ip for each in opened if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert all(is_gone(process.pid) for process in started)


def test_torchrun_is_known_by_its_variables_and_excludes_workers(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert launched_rank() == (0, 1)
    require_one_launcher(8)

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert launched_rank() == (2, 4)
    require_one_launcher(None)
    with pytest.raises(DFlashError, match="--nproc-per-node"):
        require_one_launcher(8)
