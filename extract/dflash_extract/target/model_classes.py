"""Which of transformers' classes builds a checkpoint, and which part of that model turns text into logits."""

from typing import Any

import transformers

# In order of preference. Where a multimodal family has a causal class, that mostly leaves out the other towers.
_AUTO_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForMultimodalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",  # some wrappers for audio are listed only here
)
_CAUSAL_CLASS_MISSES_WEIGHTS = {"emu3"}
_CLASSIFIERS = {"shieldgemma2"}  # which transformers lists with the models that write text


def auto_class_for(config: Any, trust_remote_code: bool, *, with_towers: bool = False) -> Any | None:
    """The class that loads this checkpoint, or None if it holds no causal LM. `with_towers` prefers a wrapper."""
    if config.is_encoder_decoder or config.model_type in _CLASSIFIERS:
        return None
    if config.model_type in _CAUSAL_CLASS_MISSES_WEIGHTS:
        return transformers.AutoModelForMultimodalLM
    own_classes = getattr(config, "auto_map", ()) if trust_remote_code else ()
    causal, *wrappers = _AUTO_CLASSES
    for name in (*wrappers, causal) if with_towers else _AUTO_CLASSES:
        auto_class = getattr(transformers, name)
        if name in own_classes or type(config) in auto_class._model_mapping:
            return auto_class
    return None


def thinker_config(config: Any) -> Any | None:
    """The config of the part of a Qwen Omni model that writes text, or None for any other model.

    Only that part is loaded, because the whole model also loads its voices, from a pickle.
    """
    thinker = getattr(config, "thinker_config", None)
    if thinker is not None:
        thinker.dtype = config.dtype
        if hasattr(config, "quantization_config"):
            thinker.quantization_config = config.quantization_config
    return thinker


def text_model_of(model: Any, auto_class: Any) -> Any:
    """The part of a model to run on text. A wrapper that demands an image, as BLIP-2 does, has a whole LM inside."""
    inner = getattr(model, "language_model", None)
    is_whole_lm = isinstance(inner, transformers.PreTrainedModel) and inner.get_output_embeddings() is not None
    if is_whole_lm and auto_class is not transformers.AutoModelForCausalLM:
        return inner
    return model
