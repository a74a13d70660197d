"""What a family calls its tensors, without the ".weight" or ".bias" at the end. The defaults are Llama's."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    embedding: str = "model.embed_tokens"
    positions: str = "model.embed_positions"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"

    # Within a layer. Matrices that read the same input have a name each, or one name if they are fused.
    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_output: str = "self_attn.o_proj"
    feed_forward_norm: str = "post_attention_layernorm"
    output_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    mlp: str = "mlp"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    shared_experts: str = "mlp.shared_experts"

    # Within an MLP or an expert.
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]
    # Other ways in which the family is saved: a prefix of names in the files, and the prefix that it means.
    aliases: tuple[tuple[str, str], ...] = ()

    def canonical(self, stored_name: str) -> str:
        for stored, meant in self.aliases:
            if stored_name.startswith(stored):
                return meant + stored_name.removeprefix(stored)
        return stored_name
