"""BERT and RoBERTa, which XLM-RoBERTa is too: encoders, whose norms follow each residual sum."""

from dataclasses import replace

from shoal.common.pooling import PoolingMode
from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.spec import Activation, Attention, Layer, Mlp, ModelSpec, Norm, Pooling
from shoal.models.tensor_names import TensorNames

CLASSIFIER = "ForSequenceClassification"  # ends the name of a reranker's architecture

_DEFAULTS = {
    "vocab_size": 30_522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
}
_ACTIVATIONS = {"gelu": Activation.GELU, "gelu_python": Activation.GELU, **parts.ACTIVATIONS}
_NAMES = TensorNames(
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    final_norm="embeddings.LayerNorm",
    layers="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    mixer_norm="attention.output.LayerNorm",
    mlp="",
    gate_up=("intermediate.dense",),
    down="output.dense",
    feed_forward_norm="output.LayerNorm",
    aliases=(("bert.", ""), ("roberta.", "")),
    old_endings=((".gamma", ".weight"), (".beta", ".bias")),
)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse("is_decoder", "add_cross_attention")
    config.require(position_embedding_type="absolute")
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden_size % heads:
        raise ValueError(f"hidden_size ({hidden_size}) is no multiple of num_attention_heads ({heads})")
    head_size = hidden_size // heads
    layer = Layer(
        mixer=Attention(
            heads=heads,
            kv_heads=heads,
            head_size=head_size,
            scale=head_size**-0.5,
            rope=None,
            qkv_bias=True,
            output_bias=True,
        ),
        feed_forward=Mlp(
            size=config.count("intermediate_size"),
            activation=config.choice("hidden_act", _ACTIVATIONS, "gelu"),
            gated=False,
            bias=True,
        ),
        norm=Norm(epsilon=config.number("layer_norm_eps", 1e-12), centered=True),
        norms_after=True,
    )
    model = parts.model(config, [layer] * parts.layer_count(config))
    return replace(
        model,
        tied_embeddings=True,
        learned_positions=model.context_length,
        token_types=config.count("type_vocab_size", 2),
        bidirectional=True,
        pooling=_pooling(config),
        names=_NAMES,
    )


def read_roberta(config: ModelConfig) -> ModelSpec:
    """RoBERTa is a BERT whose positions are counted from one past the padding token's id."""
    model = read(config)
    skipped = config.with_defaults(pad_token_id=1).count("pad_token_id", 0) + 1
    if skipped >= model.context_length:
        raise ValueError(f"pad_token_id ({skipped - 1}) leaves none of the max_position_embeddings")
    return replace(
        model,
        context_length=model.context_length - skipped,
        skipped_positions=skipped,
        names=replace(_NAMES, score_head=("classifier.dense", "classifier.out_proj")),
    )


def _pooling(config: ModelConfig) -> Pooling:
    """The pooling that sentence-transformers gives the checkpoint, unless that library's files name one."""
    if not any(name.endswith(CLASSIFIER) for name in config.architectures()):
        return Pooling(mode=PoolingMode.MEAN)
    if (labels := config.count("num_labels", len(config.nested("id2label")) or 2)) != 1:
        raise ValueError(f"a classifier with {labels} labels is not supported, only a reranker with one")
    head = Mlp(size=config.count("hidden_size"), activation=Activation.TANH, gated=False, bias=True)
    return Pooling(mode=PoolingMode.FIRST, head=head)
