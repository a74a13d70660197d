"""The table of families. Each has a function that turns its config.json into a spec."""

from collections.abc import Callable
from typing import NamedTuple

from shoal.models.config import ModelConfig
from shoal.models.families import gemma3, gpt2, llada2, llama, mistral, qwen, sdar, smollm3
from shoal.models.gguf_metadata import GgufArchitecture, GgufMetadata
from shoal.models.spec import ModelSpec


class Family(NamedTuple):
    architecture: str  # as `architectures` in config.json names it
    read: Callable[[ModelConfig], ModelSpec]


# By model_type.
FAMILIES = {
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma3.read),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3.read),
    "gpt2": Family("GPT2LMHeadModel", gpt2.read),
    "llada2_moe": Family("LLaDA2MoeModelLM", llada2.read),
    "llama": Family("LlamaForCausalLM", llama.read),
    "mistral": Family("MistralForCausalLM", mistral.read),
    "qwen2": Family("Qwen2ForCausalLM", qwen.read_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.read_qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.read_qwen3_moe),
    "sdar": Family("SDARForCausalLM", sdar.read),
    "sdar_moe": Family("SDARMoeForCausalLM", sdar.read_moe),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.read),
}

# By general.architecture in a GGUF file.
GGUF_ARCHITECTURES = {
    "bailingmoe2": GgufArchitecture(None, llada2.gguf_fields, diffusion_model_type="llada2_moe"),
    "gemma3": GgufArchitecture("gemma3_text", gemma3.gguf_fields),
    "gpt2": GgufArchitecture("gpt2", gpt2.gguf_fields),
    "llama": GgufArchitecture("llama", llama.gguf_fields, interleaved_rope=True),
    "qwen2": GgufArchitecture("qwen2", GgufMetadata.llama_fields),
    "qwen3": GgufArchitecture("qwen3", GgufMetadata.llama_fields, diffusion_model_type="sdar"),
    "qwen3moe": GgufArchitecture("qwen3_moe", qwen.gguf_moe_fields, diffusion_model_type="sdar_moe"),
    "smollm3": GgufArchitecture("smollm3", GgufMetadata.llama_fields, interleaved_rope=True),
}
