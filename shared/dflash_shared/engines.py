"""What both stages know of inference engines: which can serve a drafter for a target, and how to read their metrics.

An engine must run the target with code that hands over the states that a store holds. engine_targets.toml has an allow
list for each engine, derived from the releases below. A class name is as in a config's `architectures`, and the other
names are model types.

    targets           It serves these.
    wrappers          It serves these if it serves the text model inside.
    dspark, dflash2   It serves these with that kind of drafter alone.
    multimodal_class  AutoModelForCausalLM does not load these targets.
    plain_vocabulary  llama.cpp's converter of drafters crashes on these targets' configs.
"""

import re
import tomllib
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

RELEASES = {
    "vllm": "vLLM 0.36",
    "sglang": "SGLang 1.0.1",
    "llama.cpp": "llama.cpp at commit f5e6915",
    "tensorrt-llm": "TensorRT-LLM 1.4",
    "dflash": "dflash 0.1.0",
    "transformers": "transformers 5.27",
}


def architectures_of(config: dict[str, Any]) -> list[str]:
    """Name the class in a target's config.json, and then the text model if it wraps one. Model types fill in."""
    parts = [config, config.get("text_config") or config.get("llm_config") or {}]
    names = [next(iter(part.get("architectures") or ()), part.get("model_type")) for part in parts]
    return [name for name in names if isinstance(name, str)]


@dataclass(frozen=True)
class Family:
    """What an engine picks its code for a target by."""

    model: str
    model_type: str
    architectures: Sequence[str] = ()  # from `architectures_of`. Without them, the model type's usual class counts

    def is_listed(self, engine: str, key: str = "targets") -> bool:
        lists = _lists()[engine]
        outer, *inner = self.architectures or [self.model_type]
        name = outer
        if engine in ("dflash", "transformers"):  # the auto classes read only this
            name = self.model_type
        elif engine == "sglang" and self.model_type == "mistral3":
            # SGLang picks another class for a Mistral 3 target by its name, and only that one gives states.
            return key == "targets" and bool(re.search("mistral-small-4|mistral-large-3|leanstral", self.model.lower()))
        elif inner and (outer in lists.get("wrappers", ()) or (engine == "llama.cpp" and not inner[0].islower())):
            name = inner[0]  # llama.cpp's converter prefers the text model's class, if the config names one
        return name in lists.get(key, ())

    def only_kind(self, engine: str) -> str | None:
        """The one kind of drafter that the engine gives this target's states to, if there is just one."""
        return next((kind for kind in ("dspark", "dflash2") if self.is_listed(engine, kind)), None)

    @property
    def engines(self) -> list[str]:
        """Those that serve some kind of drafter for it."""
        return [engine for engine in RELEASES if self.is_listed(engine) or self.only_kind(engine)]


@cache
def _lists() -> dict[str, dict[str, list[str]]]:
    tables = tomllib.loads(files("dflash_shared").joinpath("engine_targets.toml").read_text(encoding="utf-8"))
    return {engine: {key: names.split() for key, names in table.items()} for engine, table in tables.items()}


def counter_totals(metrics: str, names: Container[str | None]) -> Counter[str]:
    """Sum Prometheus counters from a server's `/metrics` over their labels, such as the data-parallel replica."""
    from prometheus_client.parser import text_string_to_metric_families  # slow to import, and rarely needed

    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name in names:
                totals[sample.name] += int(sample.value)
    return totals
