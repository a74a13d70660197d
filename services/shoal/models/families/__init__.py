"""The table of families. Each has a function that turns its config.json into a spec."""

from collections.abc import Callable
from typing import NamedTuple

from shoal.models.config import ModelConfig
from shoal.models.families import gemma3, gpt2, llada2, llama, mistral, qwen, sdar, smollm3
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
