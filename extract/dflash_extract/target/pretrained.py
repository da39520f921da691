"""A target's checkpoint: its config and tokenizer at once, its weights only when asked for."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from dflash_extract.settings import ModelSettings
from dflash_extract.target import fp8
from dflash_extract.target.fingerprint import fingerprint
from dflash_extract.target.hub_kernels import drop_named_kernels, fetching_refused
from dflash_extract.target.quantised import dequantised, require_scales_used
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.s3_mirror import for_reading
from dflash_shared.store.layout import Manifest

_INERT_KEYS = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
_WEIGHTS_FAILURE = "has weights that cannot be loaded", "give a whole checkpoint in safetensors"


class PretrainedTarget:
    def __init__(self, settings: ModelSettings, dtype: str = "auto") -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._settings = settings
        self._dtype = dtype
        folder = Path(os.path.expanduser(settings.model))
        self.name = str(folder.resolve()) if folder.is_dir() else settings.model
        with self._loading("is not a model that can be loaded", "give a causal LM's Hub id or folder"):
            config_file = Path(cached_file(self.name, "config.json", revision=settings.revision))
            # The Hub's cache names a snapshot after its commit. Pinning it keeps all files of one version.
            self.revision = None if folder.is_dir() else config_file.parent.name
            self._source = {"revision": self.revision, "trust_remote_code": settings.trust_remote_code}
            self.config_values: dict[str, Any] = json.loads(config_file.read_bytes())
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self._source)
        own_code = settings.trust_remote_code and "AutoModelForCausalLM" in self.config_values.get("auto_map", ())
        is_causal = own_code or type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not is_causal or self.config.is_encoder_decoder:
            raise DFlashError(f"--model {settings.model} is a {self.config.model_type} model; give a causal LM")
        self._implementations = drop_named_kernels(self.config, settings.model)
        self.text_config = self.config.get_text_config(decoder=True)
        self.vocab_size: int = self.text_config.vocab_size
        self.num_layers: int = self.text_config.num_hidden_layers
        positions = getattr(self.text_config, "max_position_embeddings", None)
        self.max_positions: int | None = positions if positions and positions > 0 else None
        self.rope: dict[str, Any] = getattr(self.text_config, "rope_parameters", None) or {}
        # LongRoPE changes every position's rotation once the padded batch is longer than this.
        is_long = self.rope.get("rope_type") == "longrope"
        self.rope_switch: int | None = self.rope.get("original_max_position_embeddings") if is_long else None
        self.quantisation: dict[str, Any] | None = self.config_values.get(
            "quantization_config"
        ) or self.config_values.get("text_config", {}).get("quantization_config")
        self.quant_method: str | None = (self.quantisation or {}).get("quant_method")
        self.today = date.today()  # for templates that print it

    @cached_property
    def fingerprint(self) -> str:
        def fetch(name: str, **options: bool) -> Any:
            return cached_file(self.name, name, revision=self.revision, **options)

        self.require_loadable()
        with self._loading(*_WEIGHTS_FAILURE):
            index = fetch("model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
            names = json.loads(Path(index).read_bytes())["weight_map"].values() if index else ["model.safetensors"]
            return fingerprint(map(fetch, set(names)))

    def require_loadable(self) -> None:
        """What the config alone can tell, before any weights are fetched."""
        dequantised(self.quantisation, self._settings.model)

    def require_target_of(self, manifest: Manifest, store: object) -> None:
        """The same weights with another config, say for RoPE, give other states."""
        target, saved, own = manifest.target, manifest.target_config, self.config_values
        changed = sorted(key for key in {*saved, *own} - _INERT_KEYS if saved.get(key) != own.get(key))
        if changed or target.fingerprint != self.fingerprint:
            what = f"another {changed[0]} in its config" if target.fingerprint == self.fingerprint else "other weights"
            made_from = target.model + (f" at --revision {target.revision}" if target.revision else "")
            raise DFlashError(
                f"{store} was made from a target with {what} than --model {self._settings.model} has now; "
                f"give {made_from} as it was, or use another store"
            )

    @property
    def template_date(self) -> str | None:
        return self.today.isoformat() if "strftime_now" in self.template_for(None) + self.template_for(True) else None

    @cached_property
    def without_weights(self) -> Any:
        """The model on the meta device, from the config alone."""
        with self._loading(*_WEIGHTS_FAILURE), fetching_refused(), torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                self.config, trust_remote_code=self._settings.trust_remote_code
            )

    @property
    def value_bytes(self) -> int:
        """Of one weight or activation on a GPU."""
        dtype = str(self.config.dtype) if self._dtype == "auto" else self._dtype
        return 4 if "float32" in dtype else 2

    def weight_bytes(self) -> int:
        """On a GPU, and dequantised."""
        return self.without_weights.num_parameters() * self.value_bytes

    @cached_property
    def tokenizer(self) -> Any:
        with self._loading("has no tokenizer that can be loaded", "add its files or give token rows"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._source)
            if not tokenizer.encode("text", add_special_tokens=False) or len(tokenizer) <= len(
                tokenizer.all_special_ids
            ):
                raise ValueError("its vocabulary is empty")  # what some families make of missing files
            if tokenizer.is_fast:  # a saved tokenizer may have either switched on
                tokenizer.backend_tokenizer.no_truncation()
                tokenizer.backend_tokenizer.no_padding()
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
                with for_reading(file) as local:
                    text = local.read_text(encoding="utf-8-sig")
            except UnicodeError:
                raise DFlashError(f"--chat-template {file} is not UTF-8 text; save it as UTF-8") from None
            # Any text is valid Jinja, and would stand in for every conversation.
            if "messages" not in text or re.match(r'\s*\{\s*"', text):
                raise DFlashError(f"--chat-template {file} is not a Jinja template of `messages`; give a .jinja file")
            return text
        tokenizer = self.optional_tokenizer
        if tokenizer is not None and tokenizer.chat_template:
            return tokenizer.get_chat_template()
        with suppress(OSError, ValueError, LookupError, TypeError):  # where a multimodal model's processor keeps it
            return json.loads(Path(cached_file(self.name, "chat_template.json", revision=self.revision)).read_bytes())[
                "chat_template"
            ]
        return None

    def template_for(self, tools: Any) -> str:
        """Some models have a second template for conversations with tools."""
        named = None if self._settings.chat_template else getattr(self.optional_tokenizer, "chat_template", None)
        return (named.get("tool_use") if tools and isinstance(named, dict) else None) or self.template or ""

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

    def load_model(self, devices: Sequence[torch.device]) -> Any:
        """On one device, or with its layers spread over several GPUs. Quantised weights are dequantised."""
        model = self._load(devices, dequantised(self.quantisation, self._settings.model))
        if self.quant_method == "mxfp4":  # transformers 5.17 leaves the experts in bfloat16, whatever was asked for
            for weight in model.parameters():
                if weight.dtype == torch.bfloat16:
                    weight.data = weight.data.to(model.dtype)
        return model

    def load_fp8_model(self, devices: Sequence[torch.device]) -> Any:
        """With its FP8 weights as they are. Raises `fp8.Unsupported` where they cannot run so."""
        if self._dtype != "auto":
            raise fp8.Unsupported(f"--dtype {self._dtype} asks for that")
        if any(".experts." in name for name, _ in self.without_weights.named_parameters()):
            raise fp8.Unsupported("torch has no block-scaled FP8 product for experts")
        fp8.require_support(self.quantisation or {}, devices[0])
        try:
            model = self._load(devices, {})
        except DFlashError as error:
            raise fp8.Unsupported(f"transformers cannot load it as it is ({reason(error)})") from None
        fp8.replace_linears(model)
        return model

    def _load(self, devices: Sequence[torch.device], options: dict[str, Any]) -> Any:
        dtype = self._dtype
        if dtype == "auto" and devices[0].type == "cpu":
            dtype = "float32"
        placement: dict[str, Any] = {"device_map": devices[0]}
        if len(devices) > 1:
            memory = {device.index: torch.cuda.mem_get_info(device)[0] for device in devices}
            placement = {"device_map": "balanced", "max_memory": memory}
        with self._loading(*_WEIGHTS_FAILURE), fetching_refused():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                use_safetensors=True,  # the other format is a pickle
                use_kernels=False,
                output_loading_info=True,
                **self._implementations,
                **placement,
                **options,
                **self._source,
            )
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise DFlashError(
                f"--model {self._settings.model} lacks the weight {min(report['missing_keys'])}; "
                "give a whole causal LM checkpoint"
            )
        require_scales_used(report["unexpected_keys"], self.num_layers, self._settings.model)
        return model.eval().requires_grad_(False)

    @contextmanager
    def _loading(self, failure: str, cure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client and each model class raise kinds of their own
            if is_out_of_memory(error) or isinstance(error, DFlashError):
                raise
            if "trust_remote_code" in str(error):
                failure, cure = "needs code of its own", "read that code, and pass --trust-remote-code to run it"
            raise DFlashError(f"--model {self._settings.model} {failure} ({reason(error)}); {cure}") from None
