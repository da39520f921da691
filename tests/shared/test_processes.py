"""The launcher, with the new interpreters that it really starts. Other tests fork their children to save time."""

import operator
import os
import signal
import sys
import time
from functools import partial

import pytest

from dflash_shared.errors import DFlashError
from dflash_shared.processes import Children, launched_rank, require_one_launcher
from dflash_shared.settings import require_version
from support.processes import interrupt_self, start_a_sleeping_child, thread_count

SLEEP = partial(time.sleep, 600)


def finished(work, **options):
    with Children() as children:
        child = children.start(work, **options)
        assert children.wait() == [child]
    return child


def test_a_result_comes_back_though_no_buffer_could_hold_it():
    child = finished(partial(bytes, 5_000_000))
    assert (child.status, child.error, child.result) == (0, None, bytes(5_000_000))


def test_a_users_error_comes_back_and_nothing_is_printed(tmp_path, capfd):
    refused = finished(partial(require_version, 2, 1, "a file"))
    assert refused.status == 1
    assert isinstance(refused.error, DFlashError)
    assert str(refused.error).startswith("a file has format version 2")

    missing = finished((tmp_path / "missing").read_bytes)
    assert isinstance(missing.error, FileNotFoundError)
    assert missing.error.filename == str(tmp_path / "missing")
    assert capfd.readouterr().err == ""


def test_errors_are_listed_as_they_arrive():
    with Children() as children:
        slow = children.start(SLEEP)
        quick = children.start(partial(require_version, 2, 1, "first"))
        assert children.wait() == [quick]
        later = children.start(partial(require_version, 2, 1, "second"))
        assert children.wait() == [later]
        assert children.errors == [quick.error, later.error]
        assert children.running() == [slow]


def test_a_bug_prints_its_traceback(capfd):
    child = finished(partial(operator.truediv, 1, 0))
    assert (child.error, child.how_it_ended()) == (None, "exited with status 1")
    assert capfd.readouterr().err.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), "was killed by SIGKILL"),
        (partial(os._exit, 3), "exited with status 3"),
    ],
)
def test_a_crash_is_named(work, words):
    assert finished(work).how_it_ended() == words


def test_a_child_starts_with_our_environment_and_its_own_additions(monkeypatch):
    monkeypatch.setenv("INHERITED", "ours")
    monkeypatch.setenv("REPLACED", "ours")
    child = finished(partial(os.path.expandvars, "$INHERITED $REPLACED"), environment={"REPLACED": "its own"})
    assert child.result == "ours its own"
    assert os.environ["REPLACED"] == "ours"

    # Python reads this one only as it starts, as OpenMP does its own.
    assert finished(partial(eval, "__debug__"), environment={"PYTHONOPTIMIZE": "1"}).result is False


def test_a_child_has_the_threads_that_it_is_given():
    assert finished(thread_count, threads=3).result == 3


def test_a_file_in_the_working_folder_does_not_replace_a_module(tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [folder for folder in sys.path if folder])  # as under a console script
    assert finished(os.getcwd).result == str(tmp_path)


def test_output_is_relayed_line_by_line(capfd):
    pieces = r"(1, b'one\ntw'), (2, b'o \xff\r'), (1, b'\nbar\rno newline')"
    program = f"import os, time\nfor piece in [{pieces}]: os.write(*piece); time.sleep(0.02)"
    lines = []
    child = finished(partial(exec, program), on_line=lines.append)
    assert lines == ["one", "two \ufffd", "bar", "no newline"]
    assert child.last_line == "no newline"
    assert capfd.readouterr() == ("", "")


def test_ctrl_c_is_left_to_the_parent():
    assert finished(interrupt_self).result == "went on"
    # A terminal signals a whole process group. A rank stays in ours, and a child whose output is relayed does not.
    assert finished(os.getpgrp).result == os.getpgrp()
    assert finished(os.getpgrp, on_line=print).result != os.getpgrp()


def test_a_wait_times_out_and_a_request_to_stop_reaches_every_child():
    with Children() as children:
        started = [children.start(SLEEP), children.start(SLEEP)]
        assert children.wait(timeout=0) == children.wait(timeout=0.05) == []
        children.ask_to_stop()
        while children.running():
            children.wait()
    assert [child.status for child in started] == [-signal.SIGTERM, -signal.SIGTERM]


def test_no_child_outlives_the_block():
    with pytest.raises(KeyError), Children() as children:
        child = children.start(SLEEP)
        raise KeyError
    assert child.process.returncode == -signal.SIGKILL


def test_a_child_can_start_children_and_they_end_when_it_is_killed():
    with Children() as children:
        child = children.start(start_a_sleeping_child, on_line=lambda _: child.process.kill())
        # The grandchild holds the same pipe of output, so the wait ends only when that one has gone too.
        assert children.wait(timeout=60) == [child]
    assert child.status == -signal.SIGKILL
    assert int(child.last_line) != child.process.pid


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
