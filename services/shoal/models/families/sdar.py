"""SDAR: Qwen3, trained further as a block-diffusion model."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.families import qwen
from shoal.models.spec import ModelSpec

_USUAL_BLOCKS = 4, 151_669  # the size and the mask token, which the published configs leave out


def read(config: ModelConfig) -> ModelSpec:
    return replace(qwen.read_qwen3(config), blocks=parts.diffusion_blocks(config, *_USUAL_BLOCKS))


def read_moe(config: ModelConfig) -> ModelSpec:
    return replace(qwen.read_qwen3_moe(config), blocks=parts.diffusion_blocks(config, *_USUAL_BLOCKS))
