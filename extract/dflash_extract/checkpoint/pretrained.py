"""The target without its weights: config, tokenizer, chat template, fingerprint, and the checks that need no more.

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

from dflash_extract.checkpoint import families
from dflash_extract.checkpoint.adapter import find_adapter
from dflash_extract.checkpoint.files import Checkpoint, HubFailure, is_failed_request, short_hash
from dflash_extract.images.processor import Processor
from dflash_extract.inputs.records import Unusable
from dflash_extract.settings import ModelSettings
from dflash_shared.devices import is_out_of_memory
from dflash_shared.engines import RELEASES, Family, architectures_of
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.s3_mirror import for_reading
from dflash_shared.store.layout import Manifest, TargetInfo, config_hash, relevant_config
from dflash_shared.terminal import note

# The quantisations that transformers can dequantise, each with its config class there.
QUANTISATIONS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config", "compressed-tensors": "CompressedTensorsConfig"}
_ONLY_WITH_VLLM = "compressed-tensors"  # it needs a package that only vLLM's environment is sure to have
# Where ModelOpt, AutoGPTQ, AutoAWQ and AutoRound may declare a quantisation that config.json does not.
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_TEMPLATE_FILE = "chat_template.jinja"
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# Such as image_token_id, video_token_index and img_context_token_id, but not image_start_token_id.
_PLACEHOLDER_KEY = re.compile(
    r"(image|img|video|audio|sound|speech|vision|media)_((context_|placeholder_|patch_|latent_)?token|patch)_(id|index)"
)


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
        self._vocabulary_hashes: dict[int, str] = {}

        with self._explaining_failure("is not a model that can be loaded", "give a causal LM's Hub id or folder"):
            given = Checkpoint.find(settings.model, settings.revision)
            self.adapter = find_adapter(given)
            self.checkpoint = base = self.adapter.base if self.adapter else given
            self.config_values = deepcopy(base.config_values)
            self.source_options = {"revision": base.revision, "trust_remote_code": settings.trust_remote_code}
            self.config = transformers.AutoConfig.from_pretrained(base.name, **self.source_options)
            with_towers = bool(self.adapter and self.adapter.is_for_wrapper)
            auto_class = families.auto_class_for(self.config, settings.trust_remote_code, with_towers=with_towers)
        if auto_class is None:
            raise DFlashError(f"--model {settings.model} is a {self.config.model_type} model; give a causal LM")
        self.auto_class: Any = auto_class
        self.has_vision_tower = False
        self._checkpoints = (given, base)
        self.name = given.name
        self.revision = given.revision
        self.base_model = base.name if self.adapter else None
        self.base_revision = base.revision if self.adapter else None
        self.kernel_options = families.drop_named_kernels(self.config, settings.model)
        self.thinker_config = families.thinker_config(self.config)

        # A multimodal model nests its text model's config, and may nest the quantisation with it.
        self.text_config = self.config.get_text_config(decoder=True)
        text_values = self.config_values.get("text_config") or self.config_values
        self.quantisation: dict[str, Any] = (
            self.config_values.get("quantization_config") or text_values.get("quantization_config") or {}
        )
        self.quant_method: str | None = self.quantisation.get("quant_method")
        self.family: str = self.text_config.model_type
        for key in ("vocab_size", "num_hidden_layers"):
            if not getattr(self.text_config, key, None):
                raise self.unsupported(f"its config has no {key}, so it is not one stack of layers over tokens")
        self.vocab_size: int = getattr(self.text_config, "unpadded_vocab_size", None) or self.text_config.vocab_size
        if self.adapter and (resized := self.adapter.vocab_size) and resized != self.text_config.vocab_size:
            self.vocab_size = text_values["vocab_size"] = resized
        self.num_layers: int = self.text_config.num_hidden_layers
        size = getattr(self.text_config, "intermediate_size", None)  # some have none, and some one for each layer
        self.intermediate_size = size if isinstance(size, int) else None
        self.rope: dict[str, Any] = getattr(self.text_config, "rope_parameters", None) or {}
        positions = getattr(self.text_config, "max_position_embeddings", None)
        self.max_positions: int | None = positions if positions and positions > 0 else None  # its context length
        # Beyond this padded length, LongRoPE changes every position's rotation. Other targets have None.
        is_longrope = self.rope.get("rope_type") == "longrope"
        self.rope_switch: int | None = self.rope.get("original_max_position_embeddings") if is_longrope else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the weights. It downloads their files."""
        self.require_loadable()
        with self.reading_weights():
            return (self.adapter or self.checkpoint).fingerprint

    @cached_property
    def meta_model(self) -> Any:
        """The model on the meta device, which gives its weights' names and shapes from the config alone."""
        config = self.thinker_config or self.config
        with self.reading_weights(), families.without_hub_kernels(), torch.device("meta"):
            model = self.auto_class.from_config(config, trust_remote_code=self.settings.trust_remote_code)
        return families.text_model_of(model, self.auto_class)

    @property
    def value_bytes(self) -> int:
        """The size of one weight or activation on a GPU."""
        dtype = str(self.config.dtype) if self.dtype == "auto" else self.dtype
        return 4 if "float32" in dtype else 2

    def weight_bytes(self) -> int:
        """The size of the weights on a GPU. transformers dequantises them, and in vLLM they take a byte at most."""
        stays_quantised = self.quantisation and self.engine == "vllm"
        return self.meta_model.num_parameters() * (1 if stays_quantised else self.value_bytes)

    @cached_property
    def tokenizer(self) -> Any:
        # These files are downloaded first, because transformers would skip one that it failed to fetch.
        owners = [each for each in self._checkpoints for name in _TOKENIZER_FILES if each.optional_file(name)]
        template_file = self._optional_file(_TEMPLATE_FILE)
        owner = owners[0] if owners else self.checkpoint
        with self._explaining_failure("has no tokenizer that can be loaded", "add its files or give input_ids"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                owner.name,
                revision=owner.revision,
                trust_remote_code=self.settings.trust_remote_code,
                config=self.config,  # an adapter has none
                mistral_format=False,  # `mistral_common`'s tokenizer has no template
            )
            if template_file and self.adapter:  # either of the two may have a template and the other the tokenizer
                is_adapters = self.adapter.checkpoint.has(_TEMPLATE_FILE)
                if not tokenizer.chat_template or (is_adapters and self.adapter.checkpoint not in owners):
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
        """The tokenizer, or None for a folder of bare weights, which is enough for data that is already tokenised."""
        try:
            return self.tokenizer
        except HubFailure:
            raise
        except DFlashError:
            return None

    @cached_property
    def image_token_id(self) -> int | None:
        """The placeholder of an image, if the target takes images."""
        return getattr(self.thinker_config or self.config, "image_token_id", None)

    @cached_property
    def processor(self) -> Processor:
        if self.image_token_id is None:
            raise Unusable("images, which the target does not take", "give a vision-language --model")
        with self._explaining_failure("has no image processor that can be loaded", "add what it lacks"):
            kwargs = self.settings.processor_kwargs or {}
            return Processor(self.checkpoint.name, self.source_options, self.image_token_id, kwargs)

    def load_with_vision_tower(self) -> None:
        """Have the model built with its vision tower, which text alone does not need."""
        wrapper = families.auto_class_for(self.config, self.settings.trust_remote_code, with_towers=True)
        if self.adapter and wrapper is not self.auto_class:
            problem = "was trained without its base's vision tower, so its weights have other names"
            raise self.adapter.error(problem, "leave out the images, or give a checkpoint that it is merged into")
        self.auto_class, self.has_vision_tower = wrapper, True
        vars(self).pop("meta_model", None)  # its modules now have other names

    @cached_property
    def template(self) -> str | None:
        """The chat template: that of `--chat-template`, else the tokenizer's, else a multimodal processor's."""
        if file := self.settings.chat_template:
            text = ""
            with for_reading(file) as local, suppress(UnicodeError):
                text = local.read_text(encoding="utf-8-sig")
            # Any text is valid Jinja, so the wrong file would silently stand in for every conversation.
            is_json = re.match(r'\s*\{\s*"', text)
            if is_json or "messages" not in text:
                raise DFlashError(f"--chat-template {file} is not a Jinja template of `messages`; give one in UTF-8")
            return text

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

    def provisional_info(self, stop_ids: list[int]) -> TargetInfo:
        """Describe the target for a store's manifest. What only the weights can tell has a placeholder."""
        config = self.text_config
        has_experts = any(getattr(config, key, None) for key in _EXPERT_COUNT_KEYS)
        # A target that mixes sliding and full attention may have a RoPE for each kind of layer.
        rope = self.rope.get("full_attention") or self.rope
        modules = [type(part).__module__ for part in (self.config, self.optional_tokenizer)]
        has_own_model = self.auto_class.__name__ in getattr(self.config, "auto_map", ())
        has_own_code = has_own_model or any(module.startswith("transformers_modules") for module in modules)
        return TargetInfo(
            model=self.name,
            revision=self.revision,
            fingerprint="",
            model_type=self.config.model_type,
            architectures=architectures_of(self.config_values),
            dtype=self.dtype,
            num_layers=self.num_layers,
            width=config.hidden_size,
            vocab_size=self.vocab_size,
            intermediate_size=None if has_experts else self.intermediate_size,
            max_positions=self.max_positions,
            rope_theta=rope.get("rope_theta"),
            bos_token_id=getattr(config, "bos_token_id", None),
            stop_token_ids=stop_ids,
            spare_token_ids=self._spare_token_ids(),
            embedding_scale=1.0,
            logit_scale=1.0,
            logit_cap=None,
            tied_head=bool(getattr(self.config, "tie_word_embeddings", False)),
            head_bias=False,
            config_hash=config_hash(self.config_values),
            remote_code=self.settings.trust_remote_code and has_own_code,
            base_model=self.base_model,
            base_revision=self.base_revision,
            tokenizer_size=len(self.optional_tokenizer or ()) or None,
            vocabulary_hash=self.vocabulary_hash(len(self.optional_tokenizer or ())),
        )

    def vocabulary_hash(self, size: int) -> str:
        """Identify the tokens with the first `size` ids. A target without a tokenizer has no hash."""
        if size and size not in self._vocabulary_hashes and self.optional_tokenizer:
            tokens = sorted((index, token) for token, index in self.tokenizer.get_vocab().items() if index < size)
            self._vocabulary_hashes[size] = short_hash([json.dumps(tokens).encode()])
        return self._vocabulary_hashes.get(size, "")

    def require_vocabulary_of(self, other: TargetInfo, store: object) -> None:
        """Refuse a store whose token ids mean other text here. Tokens that this target has added do no harm."""
        own_hash = other.vocabulary_hash and self.vocabulary_hash(other.tokenizer_size or 0)
        is_same = own_hash == other.vocabulary_hash if own_hash else self.vocab_size == other.vocab_size
        if not is_same:
            raise DFlashError(
                f"{store} holds token ids of another vocabulary than that of --model {self.settings.model}; "
                f"give a model with the tokenizer of {other.model}, or extract from the original files"
            )

    def require_loadable(self) -> None:
        """Refuse what the engine would not load as it is meant, before any of the checkpoint's weights are fetched."""
        name = self.checkpoint.name
        fix = "give the checkpoint that it was made from, as --model or as an adapter's base_model_name_or_path"
        # Even with `--engine vllm`, transformers must be able to dequantise the target, to check vLLM's states.
        supported = [method for method in QUANTISATIONS if method != _ONLY_WITH_VLLM or self.engine == "vllm"]
        if self.quantisation and self.quant_method not in supported:
            raise DFlashError(
                f"{name} is quantised with {self.quant_method or 'an unnamed method'}, and only fp8 and mxfp4 are "
                f"read, or with --engine vllm {_ONLY_WITH_VLLM} too; {fix}"
            )
        with self.reading_weights():
            # transformers would load weights whose quantisation only another file declares as plain ones.
            if not self.quantisation and (file := next(filter(self.checkpoint.optional_file, _QUANTISATION_FILES), "")):
                raise DFlashError(f"{name} is quantised as only its {file} declares; {fix}, or remove a stale {file}")
            if self.adapter:
                self.adapter.require_mergeable(self.engine)
                self.adapter.require_same_rope(self.config)
            self.checkpoint.require_one_set(self.engine)

    def require_served(self) -> None:
        """Refuse a family whose drafter no engine would serve, from the config alone."""
        if self.family in families.UNSERVED:
            raise self.unsupported("neither vLLM 0.36 nor SGLang 1.0 gives a DFlash drafter its states")

    def require_target_of(self, manifest: Manifest, store: object, *, weights: bool = True) -> None:
        """Refuse a store that was made from other weights, or with another config: say, for RoPE.

        Without `weights`, only the config is compared, and no file of weights is fetched.
        """
        recorded = relevant_config(manifest.target_config)
        current = relevant_config(self.config_values)
        changed = sorted(key for key in {*recorded, *current} if recorded.get(key) != current.get(key))
        if weights and manifest.target.fingerprint != self.fingerprint:
            difference = "other weights"
        elif changed and manifest.target.config_hash != config_hash(self.config_values):  # paths may be left out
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

    def unsupported(self, why: str) -> DFlashError:
        """The error for a model whose architecture DFlash cannot use."""
        return DFlashError(f"{self.name} cannot have a DFlash drafter, because {why}; give another --model")

    def reading_weights(self) -> AbstractContextManager[None]:
        """Within this block, a failure becomes one sentence about the checkpoint's weights."""
        fix = "give a complete checkpoint in safetensors"
        return self._explaining_failure("has weights that cannot be loaded", fix)

    def _spare_token_ids(self) -> list[int]:
        """Ids that ordinary text never yields, in order of preference as a drafter's mask token."""
        tokenizer = self.optional_tokenizer
        if tokenizer is None:
            return []
        first_unassigned = len(tokenizer)  # an embedding often has more rows than the tokenizer has tokens
        special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        candidates = [tokenizer.mask_token_id, first_unassigned, *sorted(special, reverse=True)]
        in_use = {*self.stop_ids, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
        spare = [token for token in candidates if token is not None and token not in in_use]
        return [token for token in spare if token < self.vocab_size][:64]

    def _optional_file(self, name: str) -> Path | None:
        return next(filter(None, (each.optional_file(name) for each in self._checkpoints)), None)

    @contextmanager
    def _explaining_failure(self, failure: str, fix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client and each model class raise kinds of their own
            if is_out_of_memory(error) or isinstance(error, DFlashError):
                raise
            if is_failed_request(error):
                raise HubFailure.of(self.settings.model, "a file", error) from None
            if "trust_remote_code" in str(error):
                failure = "needs code of its own"
                fix = "read that code, and pass --trust-remote-code to run it"
            elif isinstance(error, ImportError) and "pip install" in str(error):
                failure = "needs another package"
                fix = "install it"
            raise DFlashError(f"--model {self.settings.model} {failure} ({reason(error)}); {fix}") from None


def placeholder_tokens(pretrained: PretrainedTarget) -> dict[int, str]:
    """Return the ids whose embeddings a multimodal target replaces by an image's or a sound's, each with its key."""
    found: dict[int, str] = {}
    configs: list[dict[str, Any]] = [(pretrained.thinker_config or pretrained.config).to_dict()]
    while configs:
        for key, value in configs.pop(0).items():
            if isinstance(value, dict):
                configs.append(value)
            elif isinstance(value, int) and 0 <= value < pretrained.vocab_size and _PLACEHOLDER_KEY.fullmatch(str(key)):
                found.setdefault(value, key)
    return found


def announce_serving_engines(pretrained: PretrainedTarget) -> list[str]:
    """Tell the user which engines can serve a drafter for this target, from its config alone, and return them."""
    family = Family(pretrained.name, pretrained.config.model_type, architectures_of(pretrained.config_values))
    able = [
        RELEASES[engine] + (f" (only --drafter {kind})" if (kind := family.only_kind(engine)) else "")
        for engine in family.engines
    ]
    others = [release for engine, release in RELEASES.items() if engine not in family.engines]
    if not able:
        note(f"warning: no engine is known to serve a drafter for this target; checked {', '.join(others)}")
    else:
        rest = f"; not known to: {', '.join(others)}" if others else ""
        note(f"engines that serve a drafter for this target: {', '.join(able)}{rest}")
    return family.engines
