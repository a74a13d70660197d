"""What Shoal knows about one of GGUF's architectures: how to read its metadata, and what its tensors are."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.tensor_names import TensorNames

# Most architectures use these. An MLP's name is no prefix in a file: "shexp.ffn_up" is stored as
# "ffn_up_shexp", and "dense.ffn_up" as "ffn_up".
GGUF_NAMES = TensorNames(
    embedding="token_embd",
    positions="position_embd",
    final_norm="output_norm",
    head="output",
    layers="blk",
    layer_inputs_table="per_layer_token_embd",
    layer_inputs_projection="per_layer_model_proj",
    layer_inputs_norm="per_layer_proj_norm",
    mixer_norm="attn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    qk_norms=("attn_q_norm", "attn_k_norm"),
    attention_output="attn_output",
    feed_forward_norm="ffn_norm",
    output_norms=("post_attention_norm", "post_ffw_norm"),
    mlp="dense",
    router="ffn_gate_inp",
    experts="exps",
    shared_experts="shexp",
    shared_gate="ffn_gate_inp_shexp",
    experts_input_norm="pre_ffw_norm_2",
    experts_output_norm="post_ffw_norm_2",
    shared_output_norm="post_ffw_norm_1",
    layer_input_gates="inp_gate",
    layer_input_output="proj",
    layer_input_norm="post_norm",
    queries_down="attn_q_a",
    queries_norm="attn_q_a_norm",
    queries_up="attn_q_b",
    latent_down="attn_kv_a_mqa",
    latent_norm="attn_kv_a_norm",
    latent_up="attn_kv_b",
    delta_inputs=("attn_qkv", "attn_gate"),
    delta_controls=("ssm_beta", "ssm_alpha"),
    delta_norm="ssm_norm",
    convolution="ssm_conv1d",
    convolution_inputs="shortconv.in_proj",
    recurrent_output="ssm_out",
    sinks="attn_sinks.weight",
    log_decay_rates="ssm_a",
    decay_bias="ssm_dt.bias",
    ranking_bias="exp_probs_b.bias",
    router_scale="ffn_gate_inp.scale",
    expert_scales="ffn_down_exps.scale",
    layer_scale="layer_output_scale.weight",
    gate_up=("ffn_gate", "ffn_up"),
    down="ffn_down",
)
# Several architectures name the norm before the feed-forward part for what it follows, as transformers does.
POST_ATTENTION_NAMES = replace(GGUF_NAMES, feed_forward_norm="post_attention_norm")


@dataclass(frozen=True)
class GgufArchitecture:
    """One value of `general.architecture`. GGUF does not mark a block-diffusion model as such."""

    model_type: str | None  # None if Shoal runs only the block-diffusion model of this architecture
    read_fields: Callable[[GgufMetadata], Fields]
    names: TensorNames = GGUF_NAMES
    interleaved_rope: bool = False  # whether llama.cpp's converter reorders the rows of Q and K
    tiled_value_heads: bool = False  # whether it reorders DeltaNet's value heads
    diffusion_model_type: str | None = None  # what the file is taken for when a block size is given

    def config(self, metadata: GgufMetadata, diffusion: bool) -> Fields:
        fields: Fields = {"model_type": self.model_type}
        if diffusion and self.diffusion_model_type:
            fields = {"model_type": self.diffusion_model_type, **metadata.diffusion_fields()}
        elif not self.model_type:
            raise ValueError(
                f"its architecture is supported only as {self.diffusion_model_type}, a block-diffusion model;"
                " if it is one, give --block-size"
            )
        fields |= self.read_fields(metadata)
        metadata.refuse_unread()
        return fields
