"""The GPU tests and the full-size benchmarks, with no network. `make gpu-check` runs this.

    python tests/bench/gpu_check.py [--wheels FOLDER] [--out FOLDER] [--cache FOLDER] [--rehearse] [STAGE ...]

Each stage is a command with a log and a time limit of its own, and one that fails does not stop the later ones. Stages
may be run in several calls: compiled kernels, autotuning and the wheels stay in the cache, and summary.json grows.
This file uses only the standard library, because it runs before the wheels are installed.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [ROOT / name for name in ("shared", "extract", "train")]

SECONDS = 540  # for a stage, so that a call with one ends within 10 minutes
LONG_SECONDS = 3600  # for a rehearsal's stages, and for vLLM's tests, which start over a dozen servers
GRACE_SECONDS = 10  # for an interrupted stage to print what it has, and to remove its files
TAIL_LINES = 20  # of a failed stage's log


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # for Python
    gives_figures: bool = False  # as JSON objects, one a line
    is_essential: bool = False  # the later stages are pointless if it fails
    seconds: float = SECONDS


@dataclass(frozen=True)
class Result:
    stage: str
    failure: str | None
    seconds: float
    last_line: str
    figures: list[dict[str, Any]]


def preparations(wheels: Path | None, site: Path) -> list[Stage]:
    """The wheels go into `site`, so that the machine's own packages stay as they are."""
    machine = Stage("machine", ["tests/bench/machine.py"], gives_figures=True, is_essential=True)
    if wheels is None or site.exists():
        return [machine]
    install = ["-m", "pip", "--isolated", "install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    install += ["--disable-pip-version-check", "--target", str(site)]  # which it makes only when it has succeeded
    install += [str(wheel) for wheel in sorted(wheels.resolve().glob("*.whl"))]
    return [Stage("install", install, is_essential=True), machine]


def checks(rehearse: bool) -> list[Stage]:
    # The tests mostly wait for the compiler, so several share the GPU. A benchmark has it alone.
    pytest = ["-m", "pytest", "--verbose", "--durations=10"]
    shared = [*pytest, "--numprocesses=auto", "--maxprocesses=8", "--maxschedchunk=1"]
    large = "large/8" if rehearse else "large"
    trainers = ["--trainers", "specforge", "ours", "ours-float8"]
    stages = [
        Stage("links", ["tests/bench/links.py"], gives_figures=True),
        Stage("train-tests", [*shared, "tests/train/training/test_compile.py", "tests/train/test_gpu.py"]),
        Stage("values", ["tests/bench/step_values.py", large], gives_figures=True),
        Stage("step", ["tests/bench/step.py", large, "--profile", *trainers], gives_figures=True),
        Stage(
            "published", ["tests/bench/step.py", "small" if rehearse else "published", *trainers], gives_figures=True
        ),
        Stage("extract-tests", [*shared, "tests/extract/test_gpu.py"]),
        Stage("extraction", ["tests/bench/extraction.py", *["--small"] * rehearse], gives_figures=True),
        Stage("vllm", [*pytest, "-rP", "tests/vllm"], seconds=LONG_SECONDS),
    ]
    return [replace(stage, seconds=LONG_SECONDS) for stage in stages] if rehearse else stages


def vllm_python() -> str:
    """The interpreter that has vLLM, or nothing."""
    if named := os.environ.get("VLLM_PYTHON"):
        return named
    return sys.executable if find_spec("vllm") else ""


def register_project(cache: Path) -> None:
    """A store records the project's version, which Python reads from an installed package's metadata."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    folder = cache / f"dflash_offline-{version}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: dflash-offline\nVersion: {version}\n")


def environment(cache: Path, site: Path, rehearse: bool) -> dict[str, str]:
    variables = dict(os.environ)
    variables["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in (*SOURCES, cache, site))
    variables["TRITON_CACHE_DIR"] = str(cache / "triton")  # with flash-linear-attention's two minutes of autotuning
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    variables["PYTHONUNBUFFERED"] = "1"  # so that a stage that is killed leaves its whole log
    variables["HF_HUB_OFFLINE"] = "1"
    variables["VLLM_PYTHON"] = vllm_python()
    variables.pop("DFLASH_REHEARSE", None)
    if rehearse:
        variables["DFLASH_REHEARSE"] = "1"
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def run_stages(stages: Sequence[Stage], variables: Mapping[str, str], out: Path) -> list[Result]:
    summary_file = out / "summary.json"
    summary = json.loads(summary_file.read_text()) if summary_file.exists() else {}
    results: list[Result] = []
    for stage in stages:
        print(f"{stage.name}, for at most {stage.seconds:.0f} s", flush=True)
        result = run_stage(stage, variables, out / f"{stage.name}.log")
        results.append(result)
        summary[stage.name] = asdict(result)
        summary_file.write_text(json.dumps(summary, indent=2) + "\n")  # now, in case the whole check is killed
        if result.failure and stage.is_essential:
            break
    return results


def run_stage(stage: Stage, variables: Mapping[str, str], log: Path) -> Result:
    began = time.monotonic()
    status = run_python(stage.arguments, variables, log, stage.seconds)
    seconds = round(time.monotonic() - began, 1)
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    figures = figures_in(lines) if stage.gives_figures else []
    failure = None
    if status is None:
        failure = f"it ran out of its {stage.seconds:.0f} s; repeat it, since what it compiled is kept"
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
    deadline = time.monotonic() + limit
    printed = 0
    try:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(1.0, limit))
            figures = figures_in(log.read_text(encoding="utf-8", errors="replace").splitlines())
            for figure in figures[printed:]:
                print(f"    {json.dumps(figure)}", flush=True)
            printed = len(figures)
            if process.returncode is not None:
                return process.returncode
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
        if not result.figures:
            print(f"    {result.last_line}")
    print(f"The logs and summary.json are in {out}")


def parse_options() -> argparse.Namespace:
    names = [stage.name for stage in checks(rehearse=False)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"some of: {', '.join(names)}")
    parser.add_argument("--wheels", type=Path, help="what `make gpu-wheels` collected")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-check", help="for the logs and summary.json")
    parser.add_argument("--cache", type=Path, default=ROOT / "gpu-check/cache", help="kept between calls")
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
    cache = options.cache.resolve()
    register_project(cache)
    wheel_names = sorted(os.listdir(options.wheels)) if options.wheels else []
    site = cache / f"site-{hashlib.sha256(repr(wheel_names).encode()).hexdigest()[:8]}"  # other wheels get another
    stages = preparations(options.wheels, site)
    stages += [stage for stage in checks(options.rehearse) if stage.name in options.stages]
    results = run_stages(stages, environment(cache, site, options.rehearse), options.out)
    report(results, options.out)
    return 1 if any(result.failure for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
