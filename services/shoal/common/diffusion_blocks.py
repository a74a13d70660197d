"""What makes a model a block-diffusion one. The tokenizer, the engine and the kernels all need it."""

from typing import NamedTuple


class DiffusionBlocks(NamedTuple):
    size: int  # the tokens that the model fills at once
    mask_id: int  # the token that stands at a position which is not filled yet
