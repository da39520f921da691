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
if os.sep in PYTHON:
    PYTHON = os.path.abspath(PYTHON)  # servers run in other folders; to follow a link would leave the environment
START_SECONDS = 900
# A test module's `pytestmark`. The time limit has room for a server to start.
NEEDS_VLLM = [
    pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON, the interpreter of an environment that has vLLM"),
    pytest.mark.timeout(2 * START_SECONDS),
]


def _installed_release():
    """The name and the version of the distribution that holds vLLM."""
    program = "import importlib.metadata as m; n = m.packages_distributions()['vllm'][0]; print(n, m.version(n))"
    return subprocess.check_output([PYTHON, "-c", program], text=True).split()


NAME, VERSION = _installed_release() if PYTHON else ("", "")
ON_CPU = "cpu" in NAME + VERSION  # as vLLM itself tells
# These keep vLLM on this machine.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
FLAGS = []
if ON_CPU:  # it then runs in little memory, with no compiler
    FLAGS += ["--dtype", "float32", "--enforce-eager"]
    ENVIRONMENT |= {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "TORCHDYNAMO_DISABLE": "1",
    }

# A Triton back end that does nothing. vLLM wants one that is called cpu, and Triton's interpreter never uses it.
_EMPTY_BACKEND = """
from triton.backends.{module} import {base}

class Empty({base}):
    is_active = staticmethod(lambda: False)

Empty.__abstractmethods__ = frozenset()
"""
# The interpreter has no bfloat16, so this plugin gives Qwen's vision tower vLLM's other code for its positions.
_NATIVE_VISION = """
import importlib.util

def patch():
    if importlib.util.find_spec("torchvision"):
        from vllm.model_executor.models import qwen3_vl

        qwen3_vl.triton_pos_embed_interpolate = qwen3_vl.pos_embed_interpolate_native
"""


def interpreted_triton(folder):
    """Return the variables with which a CPU build runs vLLM's second model runner, whose kernels are in Triton."""
    files = {
        "empty_backend/compiler.py": _EMPTY_BACKEND.format(module="compiler", base="BaseBackend"),
        "empty_backend/driver.py": _EMPTY_BACKEND.format(module="driver", base="DriverBase"),
        "empty_backend-1.dist-info/METADATA": "Name: empty-backend\nVersion: 1\n",
        "empty_backend-1.dist-info/entry_points.txt": "[triton.backends]\ncpu = empty_backend\n",
        "native_vision.py": _NATIVE_VISION,
        "native_vision-1.dist-info/METADATA": "Name: native-vision\nVersion: 1\n",
        "native_vision-1.dist-info/entry_points.txt": "[vllm.general_plugins]\nnative = native_vision:patch\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}


@contextmanager
def vllm_serving(model, *flags, log, environment=None):
    """Yield the address of `vllm serve MODEL FLAGS`, once it is ready. Its output goes to the file `log`."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", port]
    command += [*FLAGS, *flags]
    # The GPU check's PYTHONPATH has another transformers, which would hide the one that vLLM was installed with.
    variables = os.environ | {"PYTHONPATH": ""} | ENVIRONMENT | (environment or {})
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
