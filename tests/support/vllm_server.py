"""A real `vllm serve` on loopback, from the environment whose interpreter VLLM_PYTHON names."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import urllib3

from support.s3 import free_ports

PYTHON = os.environ.get("VLLM_PYTHON", "")
START_SECONDS = 900
# A test module's `pytestmark`. The time limit has room for a server to start.
NEEDS_VLLM = [
    pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON, the interpreter of an environment that has vLLM"),
    pytest.mark.timeout(2 * START_SECONDS),
]
# The first five keep vLLM on this machine. The others let a CPU build run in little memory, with no compiler.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}


@contextmanager
def vllm_serving(model, *flags, log, environment=None):
    """Yield the address of `vllm serve MODEL FLAGS`, once it is ready. Its output goes to the file `log`."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float32", "--enforce-eager", *flags]
    variables = os.environ | ENVIRONMENT | (environment or {})
    with log.open("wb") as output:
        # It gets a process group of its own, so that its engine and workers can be ended with it.
        process = subprocess.Popen(
            list(map(str, command)), env=variables, stdout=output, stderr=output, cwd=log.parent, process_group=0
        )
    try:
        _wait_until_ready(url, process, log)
        yield url
    finally:
        _stop(process)


def _wait_until_ready(url, process, log):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(urllib3.exceptions.HTTPError):
            if urllib3.request("GET", f"{url}/health", retries=False, timeout=10).status == 200:
                return
        time.sleep(0.5)
    raise RuntimeError(f"vLLM did not start; {log} ends:\n{log.read_text(errors='replace')[-4000:]}")


def _stop(process):
    """Ask first, since a server that is killed leaves its shared memory behind."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(30)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
