"""What each kind of server takes beyond OpenAI's API, and what it would ignore without a word."""

import math
from dataclasses import dataclass, field
from typing import Any

from dflash_extract.inputs.rows import Unusable
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_shared.terminal import note

IDS_FIELDS = ("return_token_ids", "logprobs", "top_logprobs")  # the extras that do not change an answer

# Where a request is silent, servers apply the checkpoint's cuts and penalties, or their own. These turn them off.
_NO_CUTS = {"top_p": 1.0, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
# These go only to servers that are known to read 0 as none. TGI makes of it a repetition penalty of 2.
_NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}


@dataclass(frozen=True)
class Dialect:
    """One kind of server. `extras` go into every request, unless the user has set them."""

    name: str
    extras: dict[str, Any] = field(default_factory=dict)
    ignores: tuple[str, ...] = ()  # fields that it accepts and does not follow
    sampling_warning: str = ""  # what it does to sampled answers that no request can turn off
    reasoning_key: str = "reasoning_content"  # where it looks for an earlier turn's reasoning
    safe_tokens: float = math.inf  # beyond so many it may truncate a prompt, where others refuse it
    takes_parts: bool = True  # whether content that is in several parts stays one message

    def check(self, asked: dict[str, Any]) -> None:
        """Refuse a flag that this server would ignore, and warn of what it will do unasked."""
        for name in self.ignores:
            if name in asked:
                raise DFlashError(f"{self.name} ignores {flag(name)}; leave it out, or use vLLM, SGLang or llama.cpp")
        if self.sampling_warning and asked["temperature"]:
            note(f"warning: {self.name} {self.sampling_warning}")

    def check_row(self, fields: dict[str, Any]) -> None:
        for name in self.ignores:
            if name in fields:
                raise Unusable(f"{self.name} does not pass on its {name}", "use vLLM, SGLang or llama.cpp")

    def respelt(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return an OpenAI message in the form that this server reads whole."""
        message = dict(message)
        if "reasoning_content" in message:
            message[self.reasoning_key] = message.pop("reasoning_content")
        if not self.takes_parts and isinstance(message["content"], list):
            message["content"] = "\n".join(part["text"] for part in message["content"])
        return message


_UNKNOWN = Dialect("the server", {"return_token_ids": True} | _NO_CUTS, safe_tokens=512)
_BY_OWNER = {
    "vllm": Dialect("vLLM", _UNKNOWN.extras | _NO_PENALTIES),
    "sglang": Dialect("SGLang", _UNKNOWN.extras | _NO_PENALTIES),
    # It gives token ids only among log-probabilities, which would slow other servers.
    "llamacpp": Dialect("llama.cpp", {"logprobs": True, "top_logprobs": 1} | _NO_CUTS | _NO_PENALTIES),
}
# TGI has no cuts of its own, and refuses a top_p of 1. For tools, it writes a prompt of its own and forces a grammar.
_TGI = Dialect("TGI", ignores=("top_k", "chat_template_kwargs", "tools"))
_OLLAMA = Dialect(
    "Ollama",
    {"top_p": 1.0} | _NO_PENALTIES,
    ignores=("top_k", "chat_template_kwargs"),
    sampling_warning="samples with the top_k (by default 40), min_p and repeat_penalty of the model's Modelfile",
    reasoning_key="reasoning",
    safe_tokens=0,
    takes_parts=False,
)


def dialect_of(model: str, owner: str) -> Dialect:
    """Tell the kind of server from the `owned_by` that it lists for a model."""
    if owner in _BY_OWNER:
        return _BY_OWNER[owner]
    if owner == model:
        return _TGI
    # Ollama's names are NAMESPACE/MODEL:TAG. The owner is the namespace, which is left unsaid if it is "library".
    namespaces = ["library", *model.split("/")[:-1]]
    if ":" in model and owner in namespaces:
        return _OLLAMA
    return _UNKNOWN
