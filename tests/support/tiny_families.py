"""A tiny random model of any family in transformers, made by shrinking its default config."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from dflash_extract.checkpoint.families import without_hub_kernels
from support.helpers import SIZES, VOCAB, WIDTH

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
AUDIO_WRAPPERS = ["audioflamingo3", "musicflamingo"]  # transformers lists these with its encoder-decoder models
FAMILIES = sorted({*CAUSAL, *MULTIMODAL, *AUDIO_WRAPPERS})
LAYERS = 4
MAX_VALUES = 5_000_000  # of a model's weights and buffers

# Each size, and the keys that get it wherever a config has them.
_KEYS_BY_SIZE = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    VOCAB - 4: "unpadded_vocab_size",
    WIDTH: """hidden_size d_model n_embd embed_dim embedding_size emb_dim out_hidden_size projection_dim output_dim
        word_embed_proj_dim input_embedding_size output_embedding_size text_hidden_size projector_hidden_size
        intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff dff d_inner n_inner dim_ff
        mlp_dim dense_intermediate_size intermediate_size_mlp lru_width alignment_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank index_head_dim
        hidden_size_per_layer_input""",
    8: """head_dim global_head_dim d_head d_kv kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size swa_head_dim""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts o_groups",
    1: "n_group topk_group n_groups first_k_dense_replace",
    256: "max_position_embeddings n_positions",
}
_SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_TOWER_SIZE_KEY = re.compile(r"(?<!image)(?<!crop)_size$|_dim$|channels?$|^num_embeddings$|hidden_size")
_DEPTH_KEYS = ["num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers", "depth"]

# What a config needs besides, by its model type.
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_WHOLE_MROPE = {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
_QWEN4 = _INDEXER | {"indexer_compress_ratio": 2, "hc_lowrank": 8}
_NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 32, "ngram_vocab_size_base": 64, "split_ngram_parts": 2}
_SAM = {"downsample_channels": [WIDTH, WIDTH]}
_VQ = {"channel_multiplier": [1], "num_res_blocks": 1}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 263, "IMGIMGAZ": 262, "<|extra_200|>": 261}}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_GEMMA4_ASSISTANT = SIZES | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "global_head_dim": 8}
_OWN_VALUES = {
    "apertus1p5": {"image_token_offset": 200, "audio_token_offset": 232},
    "apertus1p5_vision_tokenizer": _VQ,
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": _IMAGE_TOKENS,
    "chameleon_vqgan": _VQ,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "cosmos3_edge_text": _MROPE,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": _SPARSE,
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "mlp_layer_types": ["dense"]},
    "emu3": _IMAGE_TOKENS,
    "emu3_vqgan": _VQ,
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 16]}
    | {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [1, 1, 2]}},
    "florence_vision": {"embed_dim": [WIDTH] * 4, "depths": [1] * 4},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_assistant": {"text_config": _GEMMA4_ASSISTANT},
    "glm4v_moe_text": _WHOLE_MROPE,
    "glm4v_text": _WHOLE_MROPE,
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "glm_ocr_text": _WHOLE_MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2"}
    | {"vision_config": {"hidden_size": 64}},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_layers_per_stack": 2},
    "hunyuan_vl_text": {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [1, 1, 1, 1]}},
    "hy_v4_vl_text": _MROPE,
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "janus_vqgan": _VQ,
    "kolibri1_1": {"head_dim": 16, "index_layers": [1], "kv_source_layers": [0, 1, 2, 1]}
    | {"layer_types": ["sliding_attention", "indexed_attention"] * 2, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": WIDTH, "num_filters": 4},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "mllama_text_model": {"num_hidden_layers": LAYERS + 1},  # text skips its layer 3
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "molmo3_adapter": {"vision_feature_layer": [0]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [WIDTH] * 4},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "paddleocr_vl_text": _MROPE,
    "phi4_multimodal_audio": {"num_blocks": 1},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": _QWEN4 | _NGRAMS | {"eos_token_id": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "step3p5": {"sliding_window": 8},
    "unlimited_ocr_sam_vision_model": _SAM,
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "depths": [1] * 7},
    "wavtokenizer_encoder": {"num_filters": 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family):
    default = transformers.CONFIG_MAPPING[family]
    return default(**_shrunk(default, family, is_text=True))


def tiny_model(family):
    """Build the family in the class that its checkpoints are published for, with every tower."""
    auto_class = _auto_class(family)
    config = tiny_config(family)
    with without_hub_kernels(), torch.device("meta"):  # a size that was not shrunk could otherwise take all the memory
        outline = auto_class.from_config(config)
    sizes = {name: tensor.numel() for name, tensor in (*outline.named_parameters(), *outline.named_buffers())}
    largest = max(sizes, key=sizes.get)
    assert sum(sizes.values()) <= MAX_VALUES, f"{family} is not tiny: {largest} has {sizes[largest]:,} values"

    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():  # norms, gates and biases begin as constants, which would hide them
        weight.add_(0.05 * torch.randn(weight.shape))
    return model


def _auto_class(family):
    if family in AUDIO_WRAPPERS:
        return transformers.AutoModelForSeq2SeqLM
    if family in MULTIMODAL:
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def _shrunk(config_class, family, is_text):
    """The arguments that make this config tiny. Towers other than the text model get a single layer."""
    own_values = _OWN_VALUES.get(family, {})
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    values = {}
    for key, default in defaults.items():
        if key in _SIZES and not isinstance(default, list | tuple):
            values[key] = _SIZES[key]
        elif key in _DEPTH_KEYS:
            values[key] = LAYERS if is_text else 1
        elif key.endswith(("token_id", "token_index")) and isinstance(default, int) and default >= VOCAB:
            values[key] = 2 if key.startswith(("pad", "bos", "eos")) else VOCAB - 1
        elif not is_text and _TOWER_SIZE_KEY.search(key) and isinstance(default, int) and default >= 128:
            values[key] = WIDTH
        elif key == "is_decoder":  # BERT and its kin are causal only with this
            values[key] = is_text
        elif key == "sliding_window" and default:
            values[key] = 8
    if config_class.sub_configs and family != "gemma4_assistant":  # whose defaults fail its own validation
        default_config = config_class()
        for key in config_class.sub_configs:
            part = getattr(default_config, key, None)
            if part is not None:
                is_text_part = is_text and key in ("text_config", "thinker_config", "decoder")
                values[key] = _shrunk(type(part), part.model_type, is_text_part) | {"model_type": part.model_type}
    return _merged(values, own_values)


def _merged(values, changes):
    merged = dict(values)
    for key, change in changes.items():
        is_nested = isinstance(change, dict)
        merged[key] = _merged(values.get(key, {}), change) if is_nested else change
    return merged
