"""The configs of real models, cut to the fewest layers that have each kind of layer."""

_SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 131072, "dtype": "bfloat16"}


def _sizes(family, vocabulary, hidden, mlp, heads, kv_heads, head_size, **more):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (vocabulary, hidden, mlp, heads, kv_heads), strict=True))
    return {"model_type": family, "head_dim": head_size, **sizes, **_SMALL, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_LLADA = {"num_experts": 256, "moe_intermediate_size": 512, "n_group": 8, "topk_group": 4}
_LLADA |= {"partial_rotary_factor": 0.5, "score_function": "sigmoid", "num_shared_experts": 1}
_QWEN3_5 = {"num_hidden_layers": 2, "full_attention_interval": 2, "partial_rotary_factor": 0.25}
_QWEN3_5 |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN3_NEXT = _QWEN3_5 | {"linear_num_value_heads": 32, "shared_expert_intermediate_size": 512}
_QWEN3_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
_TWO_WINDOWS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _TWO_WINDOWS | {"sliding_window": 1024, "global_head_dim": 512, "final_logit_softcapping": 30.0}
_GEMMA4_26B = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True}
_GEMMA4_26B |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA4_26B |= {"hidden_size_per_layer_input": 0}
_GEMMA4_E2B = _GEMMA4 | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2}
_GEMMA4_E2B |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 256}
_GPT_OSS = _TWO_WINDOWS | {"sliding_window": 128, "num_local_experts": 32, "num_experts_per_tok": 4}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_LATENT |= {
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
}
_LFM2 = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_RERANKER = {"architectures": ["XLMRobertaForSequenceClassification"], "num_labels": 1, "type_vocab_size": 1}
_RERANKER |= {"max_position_embeddings": 8194}
MODELS = {
    "llama-8b": _sizes("llama", 128256, 4096, 14336, 32, 8, 128),
    "llada2-mini": _sizes("llada2_moe", 157184, 2048, 5120, 16, 4, 128, **_EXPERTS | _LLADA, mask_token_id=7),
    "qwen3-30b": _sizes("qwen3_moe", 151936, 2048, 6144, 32, 4, 128, **_EXPERTS),
    "qwen2-7b-float16": _sizes("qwen2", 152064, 3584, 18944, 28, 4, 128, dtype="float16"),
    "gemma3-4b": _sizes("gemma3_text", 262208, 2560, 10240, 8, 4, 256, sliding_window=1024),
    "gpt2": _sizes("gpt2", 50257, 768, 3072, 12, 12, 64),
    "smollm2-360m": _sizes("llama", 49152, 960, 2560, 15, 5, 64),
    "odd-float32": _sizes("qwen3_moe", 333, 69, 101, 3, 1, 22, **_EXPERTS, dtype="float32"),
    "qwen3.5-27b": _sizes(
        "qwen3_5_text", 248320, 5120, 17408, 24, 4, 256, **_QWEN3_5, linear_num_value_heads=48
    ),
    "qwen3-next": _sizes("qwen3_next", 151936, 2048, 5120, 16, 2, 256, **_QWEN3_NEXT),
    "gemma4-26b": _sizes("gemma4_text", 262144, 2816, 2112, 16, 8, 256, **_GEMMA4_26B),
    "gemma4-e2b": _sizes("gemma4_text", 262144, 1536, 6144, 8, 1, 256, **_GEMMA4_E2B),
    "gpt-oss-20b": _sizes("gpt_oss", 201088, 2880, 2880, 64, 8, 64, **_GPT_OSS),
    # Only its first layer, which has no experts. Those are routed as LLaDA2's are.
    "deepseek-v3": _sizes("deepseek_v3", 129280, 7168, 18432, 128, 128, 64, **_LATENT),
    "deepseek-v3, one of 8 ranks": _sizes("deepseek_v3", 129280, 7168, 2304, 16, 16, 64, **_LATENT),
    "lfm2-1.2b": _sizes("lfm2", 65536, 2048, 8192, 32, 8, 64, **_LFM2),
    "minilm": _sizes("bert", 30522, 384, 1536, 12, 12, 32, max_position_embeddings=512),
    "bge-reranker": _sizes("xlm-roberta", 250002, 1024, 4096, 16, 16, 64, **_RERANKER),
}
MODELS["minilm-float32"] = MODELS["minilm"] | {"dtype": "float32"}
# These keep their models' widths, which decide the kernels. With few experts and a small vocabulary, their
# weights can be made up and packed in moments, and one sampler's kernels serve them all.
_FEW = {"vocab_size": 8192}
_ONE_WINDOW = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
MODELS |= {
    "small llama": MODELS["llama-8b"] | _FEW | {"intermediate_size": 2048},
    "small qwen3-30b": MODELS["qwen3-30b"] | _FEW | {"num_experts": 9},
    "small qwen3-next": MODELS["qwen3-next"] | _FEW | {"num_experts": 4, "num_experts_per_tok": 2},
    "small gpt-oss": MODELS["gpt-oss-20b"] | _FEW | {"num_local_experts": 4} | _ONE_WINDOW,
    "small deepseek-v3": MODELS["deepseek-v3, one of 8 ranks"] | _FEW | {"hidden_size": 2048},
}
