"""A description of the target's checkpoint: its config, tokenizer, chat template and fingerprint.

Nothing here loads the weights into a model, so a command can refuse bad input in seconds, and `preview` and
`--dry-run` work without the weights. Files other than the config are read when they are first needed.
"""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from dflash_extract.settings import ModelSettings
from dflash_extract.target import families
from dflash_extract.target.adapter import find_adapter
from dflash_extract.target.checkpoint import Checkpoint
from dflash_extract.target.hub_kernels import drop_named_kernels, fetching_refused
from dflash_extract.target.model_classes import auto_class_for, text_model_of, thinker_config
from dflash_extract.target.quantised import quantisation_config, require_known_method, require_no_sidecar
from dflash_extract.target.repository import HubFailure, Repository, is_failed_request
from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.s3_mirror import for_reading
from dflash_shared.store.layout import Manifest, relevant_config

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_TEMPLATE_FILE = "chat_template.jinja"


class PretrainedTarget:
    """The files that `--model` names, in a folder or on the Hub. `dtype` and `engine` are those flags' values.

    For an adapter, `checkpoint` and the config are its base's, and its own tokenizer and other files come first.
    """

    def __init__(self, settings: ModelSettings, dtype: str = "auto", engine: str = "transformers") -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.settings = settings
        self.dtype = dtype
        self.engine = engine
        self.today = date.today()  # for chat templates that print the date

        with self._explaining_failure("is not a model that can be loaded", "give a causal LM's Hub id or folder"):
            repository = Repository.find(settings.model, settings.revision)
            self.adapter = find_adapter(repository)
            self.checkpoint = self.adapter.base if self.adapter else Checkpoint(repository)
            base = self.checkpoint.repository
            self.source_options = {"revision": base.revision, "trust_remote_code": settings.trust_remote_code}
            self.config = transformers.AutoConfig.from_pretrained(base.name, **self.source_options)
            self.auto_class = self._causal_lm_class()
        self._repositories = (repository, base)
        self.name = repository.name
        self.revision = repository.revision
        self.base_model = base.name if self.adapter else None
        self.base_revision = base.revision if self.adapter else None
        self.config_values = deepcopy(self.checkpoint.config_values)
        self.kernel_options = drop_named_kernels(self.config, settings.model)
        self.thinker_config = thinker_config(self.config)

        self.text_config = self.config.get_text_config(decoder=True)  # a multimodal model nests it
        self.vocab_size = self._size("unpadded_vocab_size", "vocab_size")  # the tokens that it can predict
        if self.adapter and (rows := self.adapter.vocab_size) and rows != self.text_config.vocab_size:
            self.vocab_size = rows
            (self.config_values.get("text_config") or self.config_values)["vocab_size"] = self.vocab_size
        self.num_layers = self._size("num_hidden_layers")
        self.tap = families.TAPS.get(self.text_config.model_type, families.Tap.LAYER_OUTPUT)
        self.rope: dict[str, Any] = getattr(self.text_config, "rope_parameters", None) or {}
        self.quantisation = quantisation_config(self.config_values)
        self.quant_method: str | None = self.quantisation.get("quant_method")

    @property
    def max_positions(self) -> int | None:
        """The longest document that the target accepts, or None if it has no limit."""
        positions = getattr(self.text_config, "max_position_embeddings", None)
        return positions if positions and positions > 0 else None

    @property
    def rope_switch(self) -> int | None:
        """The padded length beyond which LongRoPE changes every position's rotation. Other targets have None."""
        if self.rope.get("rope_type") != "longrope":
            return None
        return self.rope.get("original_max_position_embeddings")

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the weights. It fetches their files."""
        self.require_loadable()
        with self.reading_weights():
            return (self.adapter or self.checkpoint).fingerprint

    @property
    def remote_code(self) -> bool:
        """Whether the config, the model or the tokenizer is a class from the repository's own code."""
        if not self.settings.trust_remote_code:
            return False
        modules = [type(part).__module__ for part in (self.config, self.optional_tokenizer)]
        has_own_model = self.auto_class.__name__ in getattr(self.config, "auto_map", ())
        return has_own_model or any(module.startswith("transformers_modules") for module in modules)

    @cached_property
    def without_weights(self) -> Any:
        """The model's modules on the meta device, which give its weights' names and shapes from the config alone."""
        config = self.thinker_config or self.config
        with self.reading_weights(), fetching_refused(), torch.device("meta"):
            model = self.auto_class.from_config(config, trust_remote_code=self.settings.trust_remote_code)
        return text_model_of(model, self.auto_class)

    @property
    def value_bytes(self) -> int:
        """The size of one weight or activation on a GPU."""
        dtype = str(self.config.dtype) if self.dtype == "auto" else self.dtype
        return 4 if "float32" in dtype else 2

    def weight_bytes(self) -> int:
        """The size of all the weights on a GPU, once they are dequantised."""
        return self.without_weights.num_parameters() * self.value_bytes

    def packed_weight_bytes(self) -> int:
        """The size of all the weights as the checkpoint has them, at most: quantised ones count as a byte each."""
        return self.without_weights.num_parameters() if self.quantisation else self.weight_bytes()

    @cached_property
    def tokenizer(self) -> Any:
        # transformers would go on without a file that it failed to fetch.
        owners = [each for each in self._repositories for name in _TOKENIZER_FILES if each.optional_file(name)]
        template_file = self._optional_file(_TEMPLATE_FILE)
        with self._explaining_failure("has no tokenizer that can be loaded", "add its files or give token rows"):
            tokenizer = self._load_tokenizer(owners[0] if owners else self.checkpoint.repository)
            if template_file and self.adapter:  # either of the two may have a template and the other the tokenizer
                is_adapters = self.adapter.repository.has(_TEMPLATE_FILE)
                if not tokenizer.chat_template or (is_adapters and self.adapter.repository not in owners):
                    tokenizer.chat_template = template_file.read_text(encoding="utf-8")
            # When the files are missing, some families build an empty tokenizer and raise no error.
            encodes_text = bool(tokenizer.encode("text", add_special_tokens=False))
            if not encodes_text or len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("its vocabulary is empty")
            if tokenizer.is_fast:  # a saved tokenizer may have either switched on
                tokenizer.backend_tokenizer.no_truncation()
                tokenizer.backend_tokenizer.no_padding()
            return tokenizer

    @cached_property
    def optional_tokenizer(self) -> Any:
        """The tokenizer, or None for a folder of bare weights, which is enough for token rows."""
        try:
            return self.tokenizer
        except HubFailure:
            raise
        except DFlashError:
            return None

    @cached_property
    def template(self) -> str | None:
        """The chat template: that of `--chat-template`, else the tokenizer's, else a multimodal processor's."""
        if self.settings.chat_template:
            return _read_template(self.settings.chat_template)
        tokenizer = self.optional_tokenizer
        if tokenizer is not None and tokenizer.chat_template:
            return tokenizer.get_chat_template()
        processor_file = self._optional_file("chat_template.json")
        if processor_file is None:
            return None
        with self._explaining_failure("has a chat_template.json that cannot be read", "pass --chat-template FILE"):
            return json.loads(processor_file.read_bytes()).get("chat_template")

    def template_for(self, tools: Any) -> str:
        """The chat template for a conversation with these tools. Some models keep a second one for tool use."""
        if tools and not self.settings.chat_template:
            by_name = getattr(self.optional_tokenizer, "chat_template", None)
            if isinstance(by_name, dict) and by_name.get("tool_use"):
                return by_name["tool_use"]
        return self.template or ""

    @property
    def template_date(self) -> str | None:
        """The date that the chat template prints, or None if it prints none."""
        templates = self.template_for(tools=None) + self.template_for(tools=True)
        return self.today.isoformat() if "strftime_now" in templates else None

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends an answer. Three places name them, and each of the three can be incomplete."""
        places = [self.text_config, self.optional_tokenizer]
        if generation_file := self._optional_file("generation_config.json"):
            with suppress(OSError):
                places.append(transformers.GenerationConfig.from_pretrained(generation_file.parent))
        ids: list[int | None] = []
        for place in places:
            named = getattr(place, "eos_token_id", None)
            ids += named if isinstance(named, list) else [named]
        return [token for token in dict.fromkeys(ids) if token is not None and token < self.vocab_size]

    def require_loadable(self) -> None:
        """Refuse what the engine would not load as it is meant, before any of the checkpoint's weights are fetched."""
        require_known_method(self.quantisation, self.settings.model, self.engine, self.base_model)
        with self.reading_weights():
            if not self.quantisation:
                require_no_sidecar(self.checkpoint.repository)
            if self.adapter:
                self.adapter.require_mergeable(self.engine)
                self.adapter.require_same_rope(self.config)
            self.checkpoint.require_one_set(self.engine)

    def require_served(self) -> None:
        """Refuse a family whose drafter no engine would serve, from the config alone."""
        if why := families.WHY_UNSERVED.get(self.text_config.model_type):
            raise self.unfit_error(why)

    def require_target_of(self, manifest: Manifest, store: object, *, weights: bool = True) -> None:
        """Refuse a store that was made from other weights, or with another config: say, for RoPE.

        Without `weights`, only the config is compared, and no file of weights is fetched.
        """
        recorded = relevant_config(manifest.target_config)
        current = relevant_config(self.config_values)
        changed = sorted(key for key in {*recorded, *current} if recorded.get(key) != current.get(key))
        if weights and manifest.target.fingerprint != self.fingerprint:
            difference = "other weights"
        elif changed:
            difference = f"another {changed[0]} in its config"
        else:
            return
        original = manifest.target.model
        if manifest.target.revision:
            original += f" at --revision {manifest.target.revision}"
        if manifest.target.base_revision:
            original += f", with the revision {manifest.target.base_revision} of its base,"
        raise DFlashError(
            f"{store} was made from a target with {difference} than --model {self.settings.model} has now; "
            f"give {original} as it was, or use another store"
        )

    def unfit_error(self, why: str) -> DFlashError:
        """The refusal of a model whose architecture DFlash cannot use."""
        return DFlashError(f"{self.name} cannot have a DFlash drafter, because {why}; give another --model")

    def reading_weights(self) -> AbstractContextManager[None]:
        """Within this block, a failure becomes one sentence about the checkpoint's weights."""
        return self._explaining_failure("has weights that cannot be loaded", "give a whole checkpoint in safetensors")

    def _causal_lm_class(self) -> Any:
        with_towers = bool(self.adapter and self.adapter.is_for_wrapper)
        auto_class = auto_class_for(self.config, self.settings.trust_remote_code, with_towers=with_towers)
        if auto_class is None:
            raise DFlashError(f"--model {self.settings.model} is a {self.config.model_type} model; give a causal LM")
        return auto_class

    def _size(self, *keys: str) -> int:
        """The value of the first of these keys that the text model's config sets."""
        for key in keys:
            if size := getattr(self.text_config, key, None):
                return size
        raise self.unfit_error(f"its config has no {keys[-1]}, so it is not one stack of layers over tokens")

    def _load_tokenizer(self, repository: Repository) -> Any:
        return transformers.AutoTokenizer.from_pretrained(
            repository.name,
            revision=repository.revision,
            trust_remote_code=self.settings.trust_remote_code,
            config=self.config,  # an adapter has none
            mistral_format=False,  # `mistral_common`'s tokenizer has no template
        )

    def _optional_file(self, name: str) -> Path | None:
        return next(filter(None, (each.optional_file(name) for each in self._repositories)), None)

    @contextmanager
    def _explaining_failure(self, failure: str, cure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client and each model class raise kinds of their own
            if is_out_of_memory(error) or isinstance(error, DFlashError):
                raise
            if is_failed_request(error):
                raise HubFailure(self.settings.model, "a file", error) from None
            if "trust_remote_code" in str(error):
                failure = "needs code of its own"
                cure = "read that code, and pass --trust-remote-code to run it"
            elif isinstance(error, ImportError) and "pip install" in str(error):
                failure = "needs another package"
                cure = "install it"
            raise DFlashError(f"--model {self.settings.model} {failure} ({reason(error)}); {cure}") from None


def _read_template(file: Path | str) -> str:
    try:
        with for_reading(file) as local:
            text = local.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise DFlashError(f"--chat-template {file} is not UTF-8 text; save it as UTF-8") from None
    # Any text is valid Jinja, so the wrong file would silently stand in for every conversation.
    is_json = re.match(r'\s*\{\s*"', text)
    if is_json or "messages" not in text:
        raise DFlashError(f"--chat-template {file} is not a Jinja template of `messages`; give a .jinja file")
    return text
