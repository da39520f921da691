"""A PEFT adapter as the target: finding its base, and merging it into the base's weights with peft.

What comes out is a plain transformers model, so nothing else needs to know of adapters. peft only warns of a tensor
that it cannot place or a key that it does not know, and the result would be another model than was trained. Here each
is refused, and the merged model is compared with the unmerged one.
"""

import dataclasses
import hashlib
import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME

from dflash_extract.checkpoint.files import Checkpoint, short_hash
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason

_MERGEABLE_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS")
_UNMERGEABLE_KEYS = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
# These changed the base's weights before training, by chance or from data, so loading cannot repeat that.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "loftq", "lora_ga")
# These do not change the merged weights. The base counts by its own fingerprint.
_UNHASHED_KEYS = {"base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"}
_TOKEN_TABLE = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out)(\.token_adapter)?(\.base_layer)?\.weight$"
)
_MERGED_FIX = "give a model whose own weights hold all of the tuning"


def find_adapter(checkpoint: Checkpoint) -> "Adapter | None":
    if config_file := checkpoint.optional_file(ADAPTER_CONFIG_NAME):
        try:
            return Adapter(checkpoint, json.loads(config_file.read_bytes()))
        except json.JSONDecodeError as error:
            raise DFlashError(f"{config_file} is not JSON at line {error.lineno} ({error.msg}); correct it") from None
    if checkpoint.has(ADAPTER_SAFE_WEIGHTS_NAME):
        raise DFlashError(
            f"{checkpoint.name} has {ADAPTER_SAFE_WEIGHTS_NAME} without its {ADAPTER_CONFIG_NAME}; "
            "add that to apply the adapter, or move the adapter away"
        )
    return None


@dataclasses.dataclass
class Adapter:
    """A checkpoint that has an adapter_config.json, and the values of that file."""

    checkpoint: Checkpoint
    config_values: dict[str, Any]

    @cached_property
    def base(self) -> Checkpoint:
        """The weights beside the adapter if there are any, as in transformers, and else those that it names."""
        if self.checkpoint.has(CONFIG_NAME) and self.checkpoint.weight_files:
            return self.checkpoint
        try:
            base = self._named_base()
        except OSError as error:
            cause = f"{self.config_values.get('base_model_name_or_path')}: {reason(error)}"
            fix = f"set base_model_name_or_path and revision in its {ADAPTER_CONFIG_NAME}"
            raise self.error(f"has a base that cannot be found ({cause})", fix) from None
        if find_adapter(base):
            raise self.error(f"has the base {base.name}, which holds an adapter too", "merge that one first")
        return base

    @cached_property
    def vocab_size(self) -> int | None:
        """The size of the embedding or LM head, if it saved one in full, as peft does when tokens were added."""
        return next((shape[0] for name, shape in self._shapes.items() if _TOKEN_TABLE.search(name)), None)

    @property
    def is_for_wrapper(self) -> bool:
        """Whether it was trained on a multimodal wrapper, whose modules have other names than its text model's."""
        return any(".language_model." in name for name in self._shapes)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the base's fingerprint, the adapter's config and all its weights."""
        # An adapter is often left beside the weights that it was merged into, and would then be applied twice.
        with suppress(OSError):  # its base's folder has moved
            named = self._named_base() if self.base == self.checkpoint else self.base
            if named != self.base and named.fingerprint != self.base.fingerprint:
                problem = f"lies beside other weights than those of its base {named.name}, which may have it merged in"
                raise self.error(problem, "give a folder with only the adapter or only the weights")

        config = {key: value for key, value in self.config_values.items() if key not in _UNHASHED_KEYS}
        for key in ("target_modules", "exclude_modules", "feedforward_modules"):  # peft saves sets in any order
            if isinstance(config.get(key), list):
                config[key] = sorted(config[key])
        with self._weights_file.open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").digest()
        return short_hash([self.base.fingerprint.encode(), json.dumps(config, sort_keys=True).encode(), weights])

    def require_mergeable(self, engine: str) -> None:
        """Refuse what the config alone shows to be more than a change of the base's weights."""
        values = self.config_values
        if values.get("peft_type") not in _MERGEABLE_TYPES:
            types = ", ".join(_MERGEABLE_TYPES)
            raise self.error(f"is of the type {values.get('peft_type')}, and only {types} are merged", _MERGED_FIX)
        if values.get("task_type") not in (None, "CAUSAL_LM"):
            raise self.error(f"is for the task {values['task_type']}", "give one for CAUSAL_LM")
        if key := next(filter(values.get, _UNMERGEABLE_KEYS), None):
            raise self.error(f"has {key}, so it cannot be merged into its base", _MERGED_FIX)
        if str(values.get("init_lora_weights")).startswith(_UNREPEATABLE_INITS):
            problem = f"was trained on a base that init_lora_weights={values['init_lora_weights']} had changed"
            raise self.error(problem, "give the model that its training merged, or save it as a plain LoRA")
        if engine == "vllm":
            fix = "use --engine transformers, or give the model that peft's merge_and_unload() makes of it"
            raise self.error("is merged in memory, and --engine vllm reads only files", fix)

        import peft  # here, since it takes seconds

        known = {field.name for field in dataclasses.fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[values["peft_type"]])}
        if unknown := [key for key in values.keys() - known if values[key]]:
            problem = f"has {min(unknown)}, which peft {peft.__version__} would ignore"
            raise self.error(problem, "upgrade peft, or remove that key if it changes nothing")

    def require_same_rope(self, base_config: Any) -> None:
        """Axolotl saves the config that it trained with beside the adapter, but the base's config is loaded."""
        if self.base == self.checkpoint or not (file := self.checkpoint.optional_file(CONFIG_NAME)):
            return
        values = json.loads(file.read_bytes())
        if values.get("model_type") != base_config.model_type:  # only the text model was tuned
            base_config = base_config.get_text_config(decoder=True)
        ropes = []
        for config in (type(base_config).from_dict(values), base_config):
            rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
            ropes.append({key: value for key, value in rope.items() if key != "type"})  # the old name of `rope_type`
        if ropes[0] != ropes[1]:
            fix = "give the merged model with that config, or remove the file if the base's RoPE is meant"
            raise self.error(f"has a {CONFIG_NAME} with another RoPE than its base's", fix)

    @torch.no_grad()
    def merged_into(self, model: Any) -> Any:
        """Change the base's weights in place, and return the tuned model."""
        import peft

        old_size = len(model.get_input_embeddings().weight)
        if self.vocab_size not in (None, old_size):
            model.resize_token_embeddings(self.vocab_size, mean_resizing=False)
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight[old_size:] = torch.nan  # so that a row shows if the adapter does not fill it

        fix = "give it the base that it was trained on, and its config and weights as peft saved them"
        try:
            config = peft.PeftConfig.from_peft_type(**self.config_values | {"inference_mode": True})
            tuned = peft.PeftModel(model, config)
            folder = str(self._weights_file.parent)
            report = tuned.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="ignore")
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            misfit = re.search(r"size mismatch for \S+(?=:)", str(error))
            raise self.error(f"does not fit its base ({misfit[0] if misfit else reason(error)})", fix) from None
        # Of a resized table in `modules_to_save`, peft saves a second copy that it never reads.
        copies = {name.replace(".weight", ".modules_to_save.weight") for name in self._shapes}
        if unused := set(report.unexpected_keys) - copies:
            raise self.error(f"has {min(unused)}, for which its base has no place", fix)
        if report.missing_keys:
            raise self.error(f"lacks the weight {min(report.missing_keys)}", fix)

        probe = torch.linspace(0, min(old_size, self.vocab_size or old_size) // 2, steps=16).long()
        inputs = {"input_ids": probe[None].to(model.device), "use_cache": False}
        expected = model(**inputs).logits[0].float()

        # Unmerged, an adapter on one of two tied tables leaves the other alone. Merged in place, it would change both.
        lm_head = model.get_output_embeddings()
        if not isinstance(lm_head, nn.Linear) or not isinstance(model.get_input_embeddings(), nn.Embedding):
            for module in lm_head.modules():
                if isinstance(module, nn.Linear):
                    module.weight = nn.Parameter(module.weight.clone())
        model = tuned.merge_and_unload()
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        if any(table.weight[old_size:].isnan().any() for table in tables):
            raise self.error("adds tokens, and holds only one of the embedding and the LM head", "save it with both")
        errors = (model(**inputs).logits[0] - expected).norm(dim=1) / expected.norm(dim=1)
        if errors.median() > (0.002 if model.dtype == torch.float32 else 0.2):  # merging rounds each weight once more
            problem = f"gives logits that differ by {errors.median():.1%} once peft has merged it"
            raise self.error(problem, _MERGED_FIX)
        return model

    def error(self, problem: str, fix: str) -> DFlashError:
        return DFlashError(f"the adapter {self.checkpoint.name} {problem}; {fix}")

    @cached_property
    def _weights_file(self) -> Path:
        if file := self.checkpoint.optional_file(ADAPTER_SAFE_WEIGHTS_NAME):
            return file
        problem = f"has no {ADAPTER_SAFE_WEIGHTS_NAME}, and a pickle is never loaded"
        raise self.error(problem, f"save its weights in safetensors, or move its {ADAPTER_CONFIG_NAME} away")

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        with safe_open(self._weights_file, "pt") as tensors:
            return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118

    def _named_base(self) -> Checkpoint:
        name = self.config_values.get("base_model_name_or_path")
        if not name:
            raise FileNotFoundError("it names none")
        base = Checkpoint.find(name, self.config_values.get("revision"))
        base.file(CONFIG_NAME)  # any folder is found, but only this makes it a model
        return base
