"""Which of transformers' classes builds a checkpoint, and which part of that model turns text into logits."""

from typing import Any

import transformers

# A wrapper that cannot run on text alone keeps a whole language model under one of these names.
_INNER_MODEL_NAMES = ("thinker", "language_model")


def auto_class_for(config: Any, *, trust_remote_code: bool) -> Any | None:
    """The class that loads this checkpoint, or None if it holds no causal LM.

    The causal class is preferred: where a multimodal family has one, it mostly leaves out the other towers.
    """
    if config.is_encoder_decoder:
        return None
    own_classes = getattr(config, "auto_map", ()) if trust_remote_code else ()
    for auto_class in (transformers.AutoModelForCausalLM, transformers.AutoModelForMultimodalLM):
        if auto_class.__name__ in own_classes or type(config) in auto_class._model_mapping:
            return auto_class
    if "AutoModelForImageTextToText" in own_classes:
        return transformers.AutoModelForImageTextToText
    return None


def text_model_of(model: Any, auto_class: Any) -> Any:
    """The innermost part of a multimodal model that still has the LM head. Given no image or sound, it reads text."""
    if auto_class is transformers.AutoModelForCausalLM:
        return model
    for name in _INNER_MODEL_NAMES:
        inner = getattr(model, name, None)
        if isinstance(inner, transformers.PreTrainedModel) and inner.get_output_embeddings() is not None:
            return inner
    return model
