"""The target's own processor, which turns an image into tokens for the prompt and tensors for the vision tower.

A chat template writes one *mark* for an image. The processor *expands* it into the placeholder tokens whose embeddings
the model will replace, and any tokens that frame them. Nothing here knows a family's sizes, tiles or tensors.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers
from torch import Tensor

from dflash_extract.images import keys
from dflash_extract.images.files import bytes_of, decode, require_pillow
from dflash_extract.inputs.records import Unusable
from dflash_shared.errors import DFlashError, reason


class Processor:
    """placeholder: the id of the target's image token. kwargs: `--processor-kwargs`. Threads may share it."""

    def __init__(self, model: str, source_options: dict[str, Any], placeholder: int, kwargs: dict[str, Any]) -> None:
        require_pillow()
        self._placeholder = placeholder
        self._kwargs = kwargs
        self._identified = lru_cache(32)(self._identify)  # a conversation is rendered several times
        self._expansion = lru_cache(1024)(self._expand)
        # A video processor would need torchvision, so a stand-in takes its place.
        with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            self._own = transformers.AutoProcessor.from_pretrained(model, video_processor={}, **source_options)
        self._mark: str = self._own.image_token

    def expanded(self, rendered: str, urls: Sequence[str]) -> str:
        """Replace each mark that a chat template has written for these images, which are data URLs."""
        first, *others = rendered.split(self._mark)
        if len(others) != len(urls):
            fix = f"give images only where the template takes them, and no {self._mark} in the text"
            detail = f"{len(others)} for {len(urls)}"
            raise Unusable("the chat template does not write one mark for each image", fix, detail)
        expansions = (self._identified(url)[1].tolist() for url in urls)
        texts = (self._own.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in expansions)
        return first + "".join(text + other for text, other in zip(texts, others, strict=True))

    def keyed(self, ids: np.ndarray, urls: Sequence[str]) -> np.ndarray:
        """Key a document that holds the first few of these images. Placeholders that fit none of them stay plain."""
        images = []
        end = 0
        for url in urls:
            if not len(places := end + np.flatnonzero(ids[end:] == self._placeholder)):
                break
            value, expansion = self._identified(url)
            own = np.flatnonzero(expansion == self._placeholder)
            end = places[0] + own[-1] + 1 - own[0]
            if np.array_equal(ids[places[0] : end], expansion[own[0] : own[-1] + 1]):
                images.append((places[0], end, value))
        return keys.keyed(ids, images)

    def collapsed(self, tokens: np.ndarray, images: Sequence[Any]) -> list[int]:
        """Return a document's keyed tokens with one mark for each of its decoded images, as vLLM takes a prompt."""
        ids = tokens.tolist()
        for (begin, _, _), image in reversed(list(zip(keys.images_in(tokens), images, strict=True))):
            expansion = self._expansion(image.size)
            begin -= int((expansion == self._placeholder).argmax())
            ids[begin : begin + len(expansion)] = [self._own.tokenizer.convert_tokens_to_ids(self._mark)]
        return ids

    def model_inputs(
        self, model: Any, tokens: Tensor, images: Sequence[Any], attention_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return a model's arguments for keyed tokens `[batch, length]`, which hold these decoded images in order.

        The processor takes them all for one prompt, since a model fills its placeholders in order, across sequences.
        """
        inputs = self._process(images)
        own_ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        is_image = tokens < 0
        if is_image.sum() != (own_ids == self._placeholder).sum():
            raise DFlashError("the target's processor gives other tokens than when the data was tokenised; restore it")
        for name, values in inputs.items():
            if values.shape == own_ids.shape:  # such as `mm_token_type_ids`, which say which tokens are an image's
                inputs[name] = is_image * values[own_ids == self._placeholder][0]
        inputs["input_ids"] = tokens.masked_fill(is_image, self._placeholder)
        if hasattr(model.base_model, "get_rope_index"):  # mRoPE lays an image out as a grid: [3, batch, length]
            inputs["position_ids"], _ = model.base_model.get_rope_index(**inputs, attention_mask=attention_mask)
        return inputs

    def _identify(self, url: str) -> tuple[int, np.ndarray]:
        """Return an image's hash and expansion. It is decoded, since a broken one must show before the target runs."""
        content = bytes_of(url)
        return keys.image_hash(content), self._expansion(decode(content).size)

    def _expand(self, size: tuple[int, int]) -> np.ndarray:
        """Return the ids that stand for any image of this size."""
        from PIL import Image

        try:
            ids = self._process([Image.new("RGB", size)])["input_ids"][0].numpy()
        except Exception as error:  # each processor raises kinds of its own
            fix = "correct the image or --processor-kwargs"
            raise Unusable("the target's processor refuses an image", fix, reason(error)) from None
        if np.diff(np.flatnonzero(ids == self._placeholder)[:2]).tolist() != [1]:  # `keys` needs two in a row
            raise Unusable("an image of fewer than two tokens", "enlarge it, or change --processor-kwargs")
        return ids

    def _process(self, images: Sequence[Any]) -> dict[str, Any]:
        options = {"images_kwargs": dict(self._kwargs), "add_special_tokens": False, "return_tensors": "pt"}
        inputs = self._own(text=[self._mark * len(images)], images=[list(images)], **options)
        return {name: values for name, values in inputs.items() if isinstance(values, Tensor)}
