"""A target's checkpoint: its config and tokenizer at once, its weights only when asked for."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from dflash_extract.settings import TargetSettings
from dflash_shared.errors import DFlashError, reason


class Checkpoint:
    def __init__(self, settings: TargetSettings) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._settings = settings
        folder = Path(settings.model).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else settings.model
        with self._loading("is not a model that can be loaded", "give a causal LM's Hub id or folder"):
            config_file = Path(cached_file(self.name, "config.json", revision=settings.revision))
            # The Hub's cache names a snapshot after its commit. Pinning it keeps all files of one version.
            self.revision = None if folder.is_dir() else config_file.parent.name
            self._source = {"revision": self.revision, "trust_remote_code": False}
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self._source)
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.config.is_encoder_decoder:
            raise DFlashError(f"--model {settings.model} is a {self.config.model_type} model; give a causal LM")
        self.text_config = self.config.get_text_config(decoder=True)
        self.vocab_size: int = self.text_config.vocab_size
        self.num_layers: int = self.text_config.num_hidden_layers
        positions = getattr(self.text_config, "max_position_embeddings", None)
        self.max_positions: int | None = positions if positions and positions > 0 else None

    @cached_property
    def tokenizer(self) -> Any:
        with self._loading("has no tokenizer that can be loaded", "add its files or give token rows"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._source)
            if not tokenizer.encode("text", add_special_tokens=False) or len(tokenizer) <= len(
                tokenizer.all_special_ids
            ):
                raise ValueError("its vocabulary is empty")  # what some families make of missing files
            return tokenizer

    @cached_property
    def optional_tokenizer(self) -> Any:
        """None for a folder of bare weights, which is enough for token rows."""
        try:
            return self.tokenizer
        except DFlashError:
            return None

    @cached_property
    def template(self) -> str | None:
        file = self._settings.chat_template
        if file:
            try:
                return file.read_text(encoding="utf-8-sig")
            except UnicodeError:
                raise DFlashError(f"--chat-template {file} is not UTF-8 text; save it as UTF-8") from None
        tokenizer = self.optional_tokenizer
        return tokenizer.get_chat_template() if tokenizer is not None and tokenizer.chat_template else None

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends an answer. Each of the three places that name them can be incomplete."""
        holders = [self.text_config, self.optional_tokenizer]
        with suppress(OSError):
            holders.append(transformers.GenerationConfig.from_pretrained(self.name, revision=self.revision))
        named = [getattr(holder, "eos_token_id", None) for holder in holders]
        ids = [each for value in named for each in (value if isinstance(value, list) else [value])]
        return list(dict.fromkeys(each for each in ids if each is not None and each < self.vocab_size))

    def spare_token_ids(self) -> list[int]:
        """Ids that ordinary text never yields, in order of preference as a drafter's mask token."""
        tokenizer = self.optional_tokenizer
        if tokenizer is None:
            return []
        roles = {*self.stop_ids, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, None}
        special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        ids = [tokenizer.mask_token_id, len(tokenizer), *sorted(special, reverse=True)]
        return [each for each in ids if each not in roles and each < self.vocab_size][:64]

    def load_model(self, device: torch.device) -> Any:
        dtype = self._settings.dtype
        if dtype == "auto" and device.type == "cpu":
            dtype = "float32"
        with self._loading("has weights that cannot be loaded", "give a whole checkpoint in safetensors"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,  # the other format is a pickle
                output_loading_info=True,
                **self._source,
            )
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise DFlashError(
                f"--model {self._settings.model} lacks the weight {min(report['missing_keys'])}; "
                "give a whole causal LM checkpoint"
            )
        return model.eval().requires_grad_(False)

    @contextmanager
    def _loading(self, failure: str, cure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client and each model class raise kinds of their own
            raise DFlashError(f"--model {self._settings.model} {failure} ({reason(error)}); {cure}") from None


def fingerprint(model: Any) -> str:
    """Tells two sets of weights apart, wherever they lie, from a sample of every parameter."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        sample = values[:: max(1, len(values) // 1024)].to("cpu", torch.bfloat16)
        digest.update(sample.float().numpy().tobytes())
    return digest.hexdigest()[:32]
