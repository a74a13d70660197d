"""The one decoder: its tensors, and its forward pass in terms of any back end's kernels."""

from dataclasses import dataclass
from typing import Generic

from shoal.worker.kernels.interface import Kernels, Matrix, Rows, Store, Vector
from shoal.worker.models.config import ModelConfig
from shoal.worker.models.tensors import Shape, Tensor, join
from shoal.worker.models.weights import Weights


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    """Every tensor that the decoder reads. A matrix is [outputs, inputs]."""
    hidden, mlp = config.hidden_size, config.mlp_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    layer: dict[str, Shape] = {"input_layernorm.weight": (hidden,)}
    layer["post_attention_layernorm.weight"] = (hidden,)
    for name, outputs, inputs, biased in (
        ("self_attn.q_proj", queries, hidden, config.qkv_bias),
        ("self_attn.k_proj", keys, hidden, config.qkv_bias),
        ("self_attn.v_proj", keys, hidden, config.qkv_bias),
        ("self_attn.o_proj", hidden, queries, config.output_bias),
        ("mlp.gate_proj", mlp, hidden, config.mlp_bias),
        ("mlp.up_proj", mlp, hidden, config.mlp_bias),
        ("mlp.down_proj", hidden, mlp, config.mlp_bias),
    ):
        layer[f"{name}.weight"] = (outputs, inputs)
        if biased:
            layer[f"{name}.bias"] = (outputs,)
    if config.qk_norm:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (config.head_size,)

    shapes: dict[str, Shape] = {"model.embed_tokens.weight": (config.vocab_size, hidden)}
    for number in range(config.layers):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config.tied_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    return shapes


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    attention_norm: Vector
    qkv: Matrix
    qk_norms: tuple[Vector, Vector] | None
    output: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


class Decoder(Generic[Matrix, Vector]):
    def __init__(self, config: ModelConfig, weights: Weights, store: Store[Matrix, Vector]) -> None:
        shapes = tensor_shapes(config)

        def linear(*names: str) -> tuple[Tensor, Tensor | None]:
            biases = [weights.read(f"{name}.bias") for name in names if f"{name}.bias" in shapes]
            return join([weights.read(f"{name}.weight") for name in names]), join(biases) if biases else None

        def scale(name: str) -> Vector:
            return store.vector(weights.read(f"{name}.weight"))

        def layer(name: str) -> Layer[Matrix, Vector]:
            attention, mlp = f"{name}.self_attn", f"{name}.mlp"
            qk_norms = None
            if config.qk_norm:
                qk_norms = scale(f"{attention}.q_norm"), scale(f"{attention}.k_norm")
            return Layer(
                attention_norm=scale(f"{name}.input_layernorm"),
                qkv=store.matrix(*linear(*(f"{attention}.{part}_proj" for part in "qkv"))),
                qk_norms=qk_norms,
                output=store.matrix(*linear(f"{attention}.o_proj")),
                mlp_norm=scale(f"{name}.post_attention_layernorm"),
                gate_up=store.gated_matrix(*linear(f"{mlp}.gate_proj", f"{mlp}.up_proj")),
                down=store.matrix(*linear(f"{mlp}.down_proj")),
            )

        # The largest tensors come first, while there is most room for the copy that is being read.
        self.embedding = store.matrix(*linear("model.embed_tokens"))
        self.head = self.embedding if config.tied_embeddings else store.matrix(*linear("lm_head"))
        self.layers = [layer(f"model.layers.{number}") for number in range(config.layers)]
        self.final_norm = scale("model.norm")

    def forward(self, kernels: Kernels[Matrix, Vector, Rows]) -> Rows:
        """Returns the logits: [logit rows, vocabulary]."""
        hidden = kernels.embed(self.embedding)
        for number, layer in enumerate(self.layers):
            qkv = kernels.project(kernels.norm(hidden, layer.attention_norm), layer.qkv)
            queries = kernels.rotate_and_store(qkv, number, layer.qk_norms)
            if layer is self.layers[-1]:  # The other rows were needed only for their K and V.
                hidden, queries = kernels.keep_logit_rows(hidden, queries)
            hidden = kernels.project_onto(kernels.attend(queries, number), layer.output, hidden)
            gated = kernels.project_gated(kernels.norm(hidden, layer.mlp_norm), layer.gate_up)
            hidden = kernels.project_onto(gated, layer.down, hidden)
        return kernels.project(kernels.norm(hidden, self.final_norm), self.head)
