"""Keeping transformers from fetching kernels from the Hub: they are code that the user did not ask to run.

transformers fetches them in three cases. `use_kernels` is on by default in newer releases, so `loading` turns it off.
A model's config can name a kernel as its attention. And a few classes fetch their own when imported or built.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from transformers.integrations import hub_kernels

from dflash_shared.terminal import note

# What torch itself provides. Even `flash_attention_2` comes from the Hub when its package is missing.
_BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa"),
    "experts_implementation": (None, "eager", "batched_mm", "grouped_mm"),
}


def drop_named_kernels(config: Any, model: str) -> dict[str, None]:
    """Reset each implementation that `config` names and torch lacks.

    `from_pretrained` reads the config anew, so this also returns the options that reset them there.
    """
    options: dict[str, None] = {}
    for name, built_in in _BUILT_IN.items():
        text_config = config.get_text_config(decoder=True)
        named = [getattr(config, f"_{name}", None), getattr(text_config, f"_{name}", None)]
        outside = [kernel for kernel in named if kernel not in built_in]
        if outside:
            note(f"{model} names {outside[0]} as its {name}; using torch's own, since no kernel is fetched")
            setattr(config, f"_{name}", None)
            options[name] = None
    return options


@contextmanager
def fetching_refused() -> Iterator[None]:
    """Within this block, a model class that asks for a kernel gets none, and falls back on torch."""

    def refuse(name: str, **_: Any) -> None:
        raise ImportError(f"it needs the kernel {name}, and none is fetched from the Hub")

    fetch = getattr(hub_kernels, "get_kernel_hub", None)  # absent without the `kernels` package
    hub_kernels.get_kernel_hub = refuse
    # Importing GPT-Neo's module asks the `kernels` package itself for flash attention, to see whether it is there.
    package: Any = sys.modules.get("kernels") or SimpleNamespace(get_kernel=None)
    package_fetch = package.get_kernel
    package.get_kernel = refuse
    try:
        yield
    finally:
        hub_kernels.get_kernel_hub = fetch
        package.get_kernel = package_fetch
