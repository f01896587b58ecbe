"""Builds any causal language model of transformers at a tiny size, by shrinking its default config."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
_MOST_PARAMETERS = 40_000_000
_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len "
    "max_target_positions context_length",
    96: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size feed_forward_size d_inner",
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank",
    16: "head_dim d_head dim_head kv_channels v_head_dim global_head_dim swa_head_dim qk_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim hidden_size_per_layer_input",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size "
    "state_size chunk_size mamba_chunk_size laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_value_heads "
    "linear_num_heads index_n_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk "
    "num_experts_per_token moe_k moe_top_k top_k_experts o_groups",
    1: "num_expert_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# What the general rule leaves inconsistent.
_ALTERNATING = ["linear_attention", "full_attention"] * 2
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {
        "encoder_hash_byte_group_vocab": 128,
        **{f"{part}_config": {"hidden_size_global": 64} for part in ("encoder", "decoder")},
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4},
    **{name: {"per_layer_config": {}, "head_dim": 16} for name in ("dots3_note", "dots3_note_text")},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": _ALTERNATING},
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _INDEXER),
    "reformer": {"axial_pos_embds_dim": (16, 48), "hash_seed": 0},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "mamba_headdim": 16,
        "hybrid_layer_ids": [1, 3],
        "attention_hidden_size": 128,
    },
}


def tiny_model(model_type, **changes):
    """In evaluation mode, and with no parameter left at a constant, which could hide a fault."""
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    config = _shrunk(model_class.config_class(), _CHANGES.get(model_type, {}) | changes)
    with torch.device("meta"):
        if (count := model_class(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def _shrunk(config, changes):
    settings = {key: value for key, value in vars(config).items() if not key.startswith("_")}
    settings.pop("ignore_keys_at_rope_validation", None)
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in settings.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = _shrunk(value, changes.get(key, {}))
        elif key in _SIZES and type(value) is int:
            settings[key] = min(value, _SIZES[key]) if value > 0 else value
        elif key in ("head_dim", "num_key_value_heads", "num_experts_per_tok") and value is None:
            settings[key] = _SIZES[key]
        elif key.endswith(("_token_id", "_index")) and type(value) in (int, list):
            settings[key] = min(value, 2) if type(value) is int else 2
        elif isinstance(value, list | tuple) and len(value) == depth:
            layers = _one_of_each(value)
            settings[key] = [min(each, _SIZES[key]) for each in layers] if key in _SIZES else layers
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:  # Latent attention has no grouped keys.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if settings.get("qk_rope_head_dim") and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if "encoder_layers" in settings and "decoder_layers" in settings:  # The cache takes its depth from the former.
        settings["encoder_layers"] = settings["decoder_layers"]
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    settings |= {key: value for key, value in changes.items() if not hasattr(settings.get(key), "model_type")}
    return type(config)(**settings)


def _one_of_each(layers):
    """The first four, unless they lack a kind of layer that comes later."""
    kept = list(layers[: _SIZES["num_hidden_layers"]])
    return [*kept[:-1], next((each for each in layers if each not in kept), kept[-1])]
