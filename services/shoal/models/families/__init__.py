"""The table of families. Each has a function that turns its config.json into a spec."""

from collections.abc import Callable
from typing import NamedTuple

from shoal.models.config import ModelConfig
from shoal.models.families import (
    bert,
    deepseek,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    lfm2,
    llada2,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen,
    qwen3_5,
    qwen3_vl,
    sdar,
    smollm3,
)
from shoal.models.gguf_architecture import POST_ATTENTION_NAMES, GgufArchitecture
from shoal.models.gguf_metadata import GgufMetadata
from shoal.models.spec import ModelSpec


class Family(NamedTuple):
    architecture: str  # as `architectures` in config.json names it
    read: Callable[[ModelConfig], ModelSpec]


# The decoders, by model_type.
FAMILIES = {
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek.read),
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma3.read),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3.read),
    "gemma4": Family("Gemma4ForConditionalGeneration", gemma4.read),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.read),
    "gemma4_unified": Family("Gemma4UnifiedForConditionalGeneration", gemma4.read_unified),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", gemma4.read_unified),
    "glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe.read),
    "glm4v_moe": Family("Glm4vMoeForConditionalGeneration", glm4_moe.read_multimodal),
    "gpt2": Family("GPT2LMHeadModel", gpt2.read),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.read),
    "kimi_k2": Family("DeepseekV3ForCausalLM", deepseek.read),
    "kimi_k25": Family("KimiK25ForConditionalGeneration", deepseek.read_kimi_k25),
    "lfm2": Family("Lfm2ForCausalLM", lfm2.read),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", lfm2.read_moe),
    "lfm2_vl": Family("Lfm2VlForConditionalGeneration", lfm2.read_multimodal),
    "llada2_moe": Family("LLaDA2MoeModelLM", llada2.read),
    "llama": Family("LlamaForCausalLM", llama.read),
    "ministral3": Family("Ministral3ForCausalLM", ministral3.read),
    "mistral": Family("MistralForCausalLM", mistral.read),
    "mistral3": Family("Mistral3ForConditionalGeneration", ministral3.read_multimodal),
    "mixtral": Family("MixtralForCausalLM", mixtral.read),
    "phi3": Family("Phi3ForCausalLM", phi3.read),
    "qwen2": Family("Qwen2ForCausalLM", qwen.read_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.read_qwen3),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", qwen3_5.read),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", qwen3_5.read_moe),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.read_moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.read),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.read_qwen3_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_5.read_next),
    "qwen3_vl": Family("Qwen3VLForConditionalGeneration", qwen3_vl.read),
    "qwen3_vl_moe": Family("Qwen3VLMoeForConditionalGeneration", qwen3_vl.read_moe),
    "sdar": Family("SDARForCausalLM", sdar.read),
    "sdar_moe": Family("SDARMoeForCausalLM", sdar.read_moe),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.read),
}

# The encoders, by model_type. Each architecture's name ends in one of ENCODER_HEADS.
ENCODERS = {
    "bert": Family("Bert", bert.read),
    "roberta": Family("Roberta", bert.read_roberta),
    "xlm-roberta": Family("XLMRoberta", bert.read_roberta),
}
ENCODER_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", bert.CLASSIFIER)

# By general.architecture in a GGUF file.
GGUF_ARCHITECTURES = {
    "bailingmoe2": GgufArchitecture(None, llada2.gguf_fields, diffusion_model_type="llada2_moe"),
    "deepseek2": GgufArchitecture("deepseek_v3", deepseek.gguf_fields),
    "gemma3": GgufArchitecture("gemma3_text", gemma3.gguf_fields),
    "gemma4": GgufArchitecture("gemma4_text", gemma4.gguf_fields, gemma4.GGUF_NAMES),
    "glm4moe": GgufArchitecture("glm4_moe", glm4_moe.gguf_fields, POST_ATTENTION_NAMES),
    "gpt-oss": GgufArchitecture("gpt_oss", gpt_oss.gguf_fields, POST_ATTENTION_NAMES),
    "gpt2": GgufArchitecture("gpt2", gpt2.gguf_fields),
    "lfm2": GgufArchitecture("lfm2", lfm2.gguf_fields, lfm2.GGUF_NAMES),
    "lfm2moe": GgufArchitecture("lfm2_moe", lfm2.gguf_moe_fields, lfm2.GGUF_NAMES),
    "llama": GgufArchitecture("llama", llama.gguf_fields, interleaved_rope=True),
    "mistral3": GgufArchitecture("ministral3", ministral3.gguf_fields, interleaved_rope=True),
    "phi3": GgufArchitecture("phi3", phi3.gguf_fields),
    "qwen2": GgufArchitecture("qwen2", GgufMetadata.llama_fields),
    "qwen3": GgufArchitecture("qwen3", GgufMetadata.llama_fields, diffusion_model_type="sdar"),
    "qwen35": GgufArchitecture(
        "qwen3_5_text", qwen3_5.gguf_fields, POST_ATTENTION_NAMES, tiled_value_heads=True
    ),
    "qwen35moe": GgufArchitecture(
        "qwen3_5_moe_text", qwen3_5.gguf_moe_fields, POST_ATTENTION_NAMES, tiled_value_heads=True
    ),
    "qwen3moe": GgufArchitecture("qwen3_moe", qwen.gguf_moe_fields, diffusion_model_type="sdar_moe"),
    "qwen3next": GgufArchitecture("qwen3_next", qwen3_5.gguf_moe_fields, POST_ATTENTION_NAMES),
    "qwen3vl": GgufArchitecture("qwen3_vl", GgufMetadata.llama_fields),
    "qwen3vlmoe": GgufArchitecture("qwen3_vl_moe", qwen.gguf_moe_fields),
    "smollm3": GgufArchitecture("smollm3", smollm3.gguf_fields, interleaved_rope=True),
}
