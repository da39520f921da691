"""Print the machine's devices and the versions of its packages, as one JSON object.

It fails if torch sees no GPU, unless DFLASH_REHEARSE is set.
"""

import json
import os
import platform
import sys
from importlib import metadata

import torch

PACKAGES = (
    "transformers",
    "triton",
    "flash-linear-attention",
    "torchao",
    "specforge",
    "safetensors",
    "tensorstore",
    "zarr",
)


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def main() -> None:
    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    versions |= {package: version_of(package) for package in PACKAGES}
    described = [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus]
    print(json.dumps({"gpus": described, "cores": os.cpu_count(), "versions": versions}))
    if not gpus and not os.environ.get("DFLASH_REHEARSE"):
        sys.exit("torch sees no GPU; to rehearse the check on the CPU, run make gpu-check REHEARSE=1")


if __name__ == "__main__":
    main()
