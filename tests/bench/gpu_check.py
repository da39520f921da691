"""The GPU tests and the full-size benchmarks, in under 10 minutes, with no network. `make gpu-check` runs this.

    python tests/bench/gpu_check.py [--wheels FOLDER] [--out FOLDER] [--rehearse] [STAGE ...]

Each stage is a command with a log of its own. One that fails or runs out of time does not stop the later ones.
The tests that need vLLM come last, with time of their own, if VLLM_PYTHON is set or this Python has vLLM.
This file uses only the standard library, because it runs before the wheels are installed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [ROOT / name for name in ("shared", "extract", "train")]
TESTS = ["tests/train/training/test_compile.py", "tests/train/test_gpu.py", "tests/extract/test_gpu.py"]

SECONDS = 570  # with GRACE_SECONDS for the last stage, still under 10 minutes
REHEARSAL_SECONDS = 3600
VLLM_SECONDS = 3600  # its tests start over a dozen servers, one after another
GRACE_SECONDS = 10  # for an interrupted stage to print what it has, and to remove its files
TAIL_LINES = 20  # of a failed stage's log


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # for Python
    weight: int  # its claim on the time, beside the other stages' weights
    gives_figures: bool = False  # as JSON objects, one a line
    is_essential: bool = False  # the later stages are pointless if it fails
    own_seconds: int = 0  # a limit in place of a share of the time


@dataclass(frozen=True)
class Result:
    stage: str
    failure: str | None
    seconds: float
    last_line: str
    figures: list[dict[str, Any]]


def preparations(wheels: Path | None, site: Path) -> list[Stage]:
    """The wheels go into `site`, so that the machine's own packages stay as they are."""
    machine = Stage("machine", ["tests/bench/machine.py"], 50, gives_figures=True, is_essential=True)
    if wheels is None:
        return [machine]
    install = ["-m", "pip", "--isolated", "install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    install += ["--disable-pip-version-check", "--target", str(site)]
    install += [str(wheel) for wheel in sorted(wheels.resolve().glob("*.whl"))]
    return [Stage("install", install, 50, is_essential=True), machine]


def checks(rehearse: bool) -> list[Stage]:
    # The tests mostly wait for the compiler, so several share the GPU. A benchmark has it alone.
    sharing = ["--numprocesses=auto", "--maxprocesses=8", "--maxschedchunk=1"]
    tests = ["-m", "pytest", "--verbose", "--durations=10", *sharing, *TESTS]
    step = ["tests/bench/step.py", "large/8" if rehearse else "large", "--rounds", "1", "--profile"]
    muon = ["tests/bench/step.py", "large/8-muon" if rehearse else "large-muon", "--rounds", "1"]
    extraction = ["tests/bench/extraction.py", "--small"] if rehearse else ["tests/bench/extraction.py"]
    return [
        Stage("tests", tests, 160),
        Stage("step", [*step, "--trainers", "ours", "specforge"], 190, gives_figures=True),
        Stage("muon", [*muon, "--trainers", "ours"], 100, gives_figures=True),
        Stage("extraction", extraction, 100, gives_figures=True),
        Stage("vllm", ["-m", "pytest", "--verbose", "-rP", "tests/vllm"], 0, own_seconds=VLLM_SECONDS),
    ]


def vllm_python() -> str:
    """The interpreter that has vLLM, or nothing."""
    if named := os.environ.get("VLLM_PYTHON"):
        return named
    return sys.executable if find_spec("vllm") else ""


def register_project(site: Path) -> None:
    """A store records the project's version, which Python reads from an installed package's metadata."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    folder = site / f"dflash_offline-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: dflash-offline\nVersion: {version}\n")


def environment(site: Path, rehearse: bool) -> dict[str, str]:
    variables = dict(os.environ)
    variables["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in (*SOURCES, site))
    variables["PYTHONUNBUFFERED"] = "1"  # so that a stage that is killed leaves its whole log
    variables["HF_HUB_OFFLINE"] = "1"
    variables["VLLM_PYTHON"] = vllm_python()
    variables.pop("DFLASH_REHEARSE", None)
    if rehearse:
        variables["DFLASH_REHEARSE"] = "1"
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def run_stages(stages: Sequence[Stage], variables: Mapping[str, str], out: Path, seconds: float) -> list[Result]:
    """Each stage may use its share of the time that is left, so what one saves goes to the later ones."""
    deadline = time.monotonic() + seconds
    results: list[Result] = []
    for place, stage in enumerate(stages):
        if stage.own_seconds:
            limit = float(stage.own_seconds)
        else:
            share = stage.weight / sum(each.weight for each in stages[place:])
            limit = max(0.0, share * (deadline - time.monotonic()))
        print(f"{stage.name}, for at most {limit:.0f} s", flush=True)
        result = run_stage(stage, variables, out / f"{stage.name}.log", limit)
        results.append(result)
        # After every stage, in case the whole check is killed.
        (out / "summary.json").write_text(json.dumps([asdict(each) for each in results], indent=2) + "\n")
        if result.failure and stage.is_essential:
            break
    return results


def run_stage(stage: Stage, variables: Mapping[str, str], log: Path, limit: float) -> Result:
    began = time.monotonic()
    status = run_python(stage.arguments, variables, log, limit)
    seconds = round(time.monotonic() - began, 1)
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    figures = figures_in(lines) if stage.gives_figures else []
    failure = None
    if status is None:
        failure = f"it ran out of its {limit:.0f} s"
    elif status:
        failure = f"it ended with status {status}"
    elif any("failed" in figure for figure in figures):  # step.py goes on without a trainer that fails
        failure = "one of its trainers failed"
    elif stage.gives_figures and not figures:
        failure = "it gave no figures"
    if failure:
        print(*lines[-TAIL_LINES:], sep="\n", flush=True)
    return Result(stage.name, failure, seconds, lines[-1] if lines else "", figures)


def run_python(arguments: Sequence[str], variables: Mapping[str, str], log: Path, limit: float) -> int | None:
    """The exit status, or None after `limit` seconds. No process that it started is left to hold the GPU."""
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, process_group=0, **streams)
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints its failures, and a benchmark where it was
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def figures_in(lines: Sequence[str]) -> list[dict[str, Any]]:
    figures = []
    for line in lines:
        if line.startswith("{"):
            with suppress(json.JSONDecodeError):
                figures.append(json.loads(line))
    return figures


def report(results: Sequence[Result], out: Path) -> None:
    print()
    for result in results:
        verdict = f"FAILED: {result.failure}" if result.failure else "passed"
        print(f"{result.stage:<12}{result.seconds:>6.0f} s  {verdict}")
        for line in [json.dumps(figure) for figure in result.figures] or [result.last_line]:
            print(f"    {line}")
    print(f"The logs and summary.json are in {out}")


def parse_options() -> argparse.Namespace:
    names = [stage.name for stage in checks(rehearse=False)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"some of: {', '.join(names)}")
    parser.add_argument("--wheels", type=Path, help="what `make gpu-wheels` collected")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-check", help="for the logs and summary.json")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small sizes")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in names]:
        parser.error(f"{unknown[0]} is not a stage; choose among {', '.join(names)}")
    if not vllm_python():
        if "vllm" in options.stages:  # all its tests would be skipped, and it would pass
            parser.error("the stage vllm needs vLLM; name a Python that has it with make gpu-check VLLM_PYTHON=...")
        names.remove("vllm")
    options.stages = options.stages or names
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels {options.wheels} holds no wheel; run make gpu-wheels on a machine that is online")
    if find_spec("torch") is None:
        parser.error(f"{sys.executable} has no torch; name a Python that has it with make gpu-check PYTHON=...")
    return options


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    # Both unwind, which ends the stage's processes. A background job starts with SIGINT ignored, and stages would too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="dflash-gpu-check-") as folder:
        site = Path(folder)
        register_project(site)
        stages = preparations(options.wheels, site)
        stages += [stage for stage in checks(options.rehearse) if stage.name in options.stages]
        seconds = REHEARSAL_SECONDS if options.rehearse else SECONDS
        results = run_stages(stages, environment(site, options.rehearse), options.out, seconds)
    report(results, options.out)
    return 1 if any(result.failure for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
