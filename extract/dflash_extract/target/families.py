"""The families for which an engine does not simply give a drafter each anchor layer's output.

A store must hold what the drafter will be given when it is served. All here was read from the source of vLLM 0.36 and
SGLang 1.0. The keys are the `model_type` of the text model's config. `dflash_shared.engine_targets` says which engine
serves which family; those in `WHY_UNSERVED` are on none of its lists, and no store is made of them.
"""

from enum import Enum, auto


class Tap(Enum):
    """Where an anchor layer's state is taken. Some families pass several residual streams from layer to layer."""

    LAYER_OUTPUT = auto()
    MEAN_OF_STREAMS = auto()
    NEXT_ATTENTION_INPUT = auto()  # the mix of the streams that the next layer's attention reads


TAPS = {
    "deepseek_v4": Tap.MEAN_OF_STREAMS,
    "glm5_next_text": Tap.MEAN_OF_STREAMS,
    "qwen4_exp_text": Tap.NEXT_ATTENTION_INPUT,
    "qwen4_moe_text": Tap.NEXT_ATTENTION_INPUT,
    "qwen4_text": Tap.NEXT_ATTENTION_INPUT,
}

_NO_ENGINE = "neither vLLM 0.36 nor SGLang 1.0 gives a DFlash drafter its states"
_SEVERAL_STREAMS = f"its layers pass on several residual streams, and {_NO_ENGINE}"
WHY_UNSERVED = {
    "gemma3n_text": _SEVERAL_STREAMS,
    "hy_v4": _SEVERAL_STREAMS,
    "hy_v4_vl_text": _SEVERAL_STREAMS,
    "longcat_flash": _NO_ENGINE,
    "xlm": f"transformers has no module for a whole layer of it, and {_NO_ENGINE}",
}
