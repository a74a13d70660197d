"""The one decoder: its tensors, and its forward pass in terms of any back end's kernels."""

from dataclasses import dataclass
from typing import Generic

from shoal.checkpoint.tensors import Shape, Tensor, join
from shoal.checkpoint.weights import Tensors
from shoal.models.legacy_families import FAMILIES
from shoal.models.spec import ModelConfig
from shoal.worker.kernels.interface import Kernels, Matrix, Mixture, Mlp, Rows, Store, Vector


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    """Every tensor that the decoder reads. A matrix is [outputs, inputs]."""
    names, hidden, experts = FAMILIES[config.family].names, config.hidden_size, config.experts
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    shapes: dict[str, Shape] = {f"{names.embedding}.weight": (config.vocab_size, hidden)}

    def linear(name: str, outputs: int, inputs: int, biased: bool) -> None:
        shapes[f"{name}.weight"] = (outputs, inputs)
        if biased:
            shapes[f"{name}.bias"] = (outputs,)

    def mlp(name: str, size: int) -> None:
        linear(f"{name}.gate_proj", size, hidden, config.mlp_bias)
        linear(f"{name}.up_proj", size, hidden, config.mlp_bias)
        linear(f"{name}.down_proj", hidden, size, config.mlp_bias)

    for number in range(config.layers):
        layer = f"model.layers.{number}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{layer}.{name}.weight"] = (hidden,)
        widths = (queries, keys, keys) if len(names.qkv) > 1 else (queries + 2 * keys,)
        for name, width in zip(names.qkv, widths, strict=True):
            linear(f"{layer}.{name}", width, hidden, config.qkv_bias)
        linear(f"{layer}.{names.output}", hidden, queries, config.output_bias)
        if experts and number in experts.layers:
            shapes[f"{layer}.mlp.gate.weight"] = (experts.count, hidden)
            if experts.biased:
                shapes[f"{layer}.mlp.gate.expert_bias"] = (experts.count,)
            for expert in range(experts.count):
                mlp(f"{layer}.mlp.experts.{expert}", experts.mlp_size)
            if experts.shared:
                mlp(f"{layer}.mlp.shared_experts", experts.shared * experts.mlp_size)
        else:
            mlp(f"{layer}.mlp", config.mlp_size)
        if config.qk_norm:
            shapes |= {f"{layer}.{name}.weight": (config.head_size,) for name in names.qk_norms}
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
    mlp: Mlp[Matrix] | None  # beside a mixture, its shared experts
    mixture: Mixture[Matrix, Vector] | None


class Decoder(Generic[Matrix, Vector]):
    def __init__(self, config: ModelConfig, weights: Tensors, store: Store[Matrix, Vector]) -> None:
        shapes, names, experts = tensor_shapes(config), FAMILIES[config.family].names, config.experts

        def linear(*names: str) -> tuple[Tensor, Tensor | None]:
            biases = [weights.read(f"{name}.bias") for name in names if f"{name}.bias" in shapes]
            return join([weights.read(f"{name}.weight") for name in names]), join(biases) if biases else None

        def scale(name: str) -> Vector:
            return store.vector(weights.read(f"{name}.weight"))

        def mlp(name: str) -> Mlp[Matrix]:
            gate_up = store.gated_matrix(*linear(f"{name}.gate_proj", f"{name}.up_proj"))
            return Mlp(gate_up, store.matrix(*linear(f"{name}.down_proj")))

        def layer(number: int) -> Layer[Matrix, Vector]:
            name = f"model.layers.{number}"
            query_norm, key_norm = (f"{name}.{each}" for each in names.qk_norms)
            dense, mixture = f"{name}.mlp", None
            if experts and number in experts.layers:
                mixture = Mixture(
                    store.matrix(*linear(f"{name}.mlp.gate")),
                    store.vector(weights.read(f"{name}.mlp.gate.expert_bias")) if experts.biased else None,
                    [mlp(f"{name}.mlp.experts.{expert}") for expert in range(experts.count)],
                )
                dense = f"{name}.mlp.shared_experts" if experts.shared else ""
            return Layer(
                attention_norm=scale(f"{name}.input_layernorm"),
                qkv=store.matrix(*linear(*(f"{name}.{each}" for each in names.qkv))),
                qk_norms=(scale(query_norm), scale(key_norm)) if config.qk_norm else None,
                output=store.matrix(*linear(f"{name}.{names.output}")),
                mlp_norm=scale(f"{name}.post_attention_layernorm"),
                mlp=mlp(dense) if dense else None,
                mixture=mixture,
            )

        # The largest tensors come first, while there is most room for the copy that is being read.
        self.embedding = store.matrix(*linear(names.embedding))
        self.head = self.embedding if config.tied_embeddings else store.matrix(*linear("lm_head"))
        self.layers = [layer(number) for number in range(config.layers)]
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
            normed = kernels.norm(hidden, layer.mlp_norm)
            if mlp := layer.mlp:
                hidden = kernels.project_onto(kernels.project_gated(normed, mlp.gate_up), mlp.down, hidden)
            if layer.mixture:
                hidden = kernels.mix_onto(normed, layer.mixture, hidden)
        return kernels.project(kernels.norm(hidden, self.final_norm), self.head)
