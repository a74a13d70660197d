"""What a family calls its tensors, without the ".weight" or ".bias" at the end.

The defaults are Llama's. For a part that Llama lacks, they are those of the first family that had the part.
"""

from dataclasses import dataclass, replace

# How multimodal checkpoints name their text model's tensors, as `aliases`.
MULTIMODAL_PREFIXES = (("language_model.", ""), ("model.language_model.", "model."))


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    embedding: str = "model.embed_tokens"
    positions: str = "model.embed_positions"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    token_types: str = "embeddings.token_type_embeddings"
    score_head: tuple[str, str] = ("pooler.dense", "classifier")
    layers: str = "model.layers"
    layer_inputs_table: str = "model.embed_tokens_per_layer"
    layer_inputs_projection: str = "model.per_layer_model_projection"
    layer_inputs_norm: str = "model.per_layer_projection_norm"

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
    shared_gate: str = "mlp.shared_expert_gate"
    experts_input_norm: str = "pre_feedforward_layernorm_2"
    experts_output_norm: str = "post_feedforward_layernorm_2"
    shared_output_norm: str = "post_feedforward_layernorm_1"
    layer_input_gates: str = "per_layer_input_gate"
    layer_input_output: str = "per_layer_projection"
    layer_input_norm: str = "post_per_layer_input_norm"

    # Within a layer with latent attention. Queries that are not compressed have the first name of `qkv`.
    queries_down: str = "self_attn.q_a_proj"
    queries_norm: str = "self_attn.q_a_layernorm"
    queries_up: str = "self_attn.q_b_proj"
    latent_down: str = "self_attn.kv_a_proj_with_mqa"
    latent_norm: str = "self_attn.kv_a_layernorm"
    latent_up: str = "self_attn.kv_b_proj"

    # Within a recurrent layer. If DeltaNet's two pairs are fused, they have each key head's rows together.
    delta_inputs: tuple[str, ...] = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")
    delta_controls: tuple[str, ...] = ("linear_attn.in_proj_b", "linear_attn.in_proj_a")
    delta_norm: str = "linear_attn.norm"
    convolution: str = "linear_attn.conv1d"
    convolution_inputs: str = "conv.in_proj"  # of a ShortConvolution
    recurrent_output: str = "linear_attn.out_proj"

    # Within a layer too. These names are whole, since the tensors have no ".weight" at their end.
    sinks: str = "self_attn.sinks"
    log_decay_rates: str = "linear_attn.A_log"
    decay_bias: str = "linear_attn.dt_bias"
    ranking_bias: str = "mlp.gate.expert_bias"
    router_scale: str = "router.scale"
    expert_scales: str = "router.per_expert_scale"
    layer_scale: str = "layer_scalar"

    # Within an MLP or an expert.
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]
    interleaved_experts: bool = False  # whether a stack of experts has each gate's row beside its up's
    # Other ways in which the family is saved: a prefix of names in the files, and the prefix that it means.
    aliases: tuple[tuple[str, str], ...] = ()
    old_endings: tuple[tuple[str, str], ...] = ()  # the same for the ends of names

    def without_head(self) -> "TensorNames":
        """These names, with aliases for a decoder that was saved without its head and its prefix "model."."""
        if not self.embedding.startswith("model."):
            return self
        text_model = ("language_model.model.", "model."), ("language_model.", "model.")
        return replace(self, aliases=(*text_model, *self.aliases, ("model.", "model."), ("", "model.")))

    def is_transposed(self, name: str) -> bool:
        """Whether the matrix of this name is stored as [inputs, outputs]."""
        return self.transposed and name.startswith(f"{self.layers}.")

    def canonical(self, stored_name: str) -> str:
        for stored, meant in self.old_endings:
            if stored_name.endswith(stored):
                stored_name = stored_name.removesuffix(stored) + meant
        for stored, meant in self.aliases:
            if stored_name.startswith(stored):
                return meant + stored_name.removeprefix(stored)
        return stored_name
