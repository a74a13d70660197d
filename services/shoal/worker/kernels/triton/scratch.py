"""An upper bound on a step's temporary values, in the model's type. A float32 or an int32 counts as two."""

from shoal.models.spec import DeltaNet, Mixer, Mixture, Mlp, ModelSpec, ShortConvolution


def values_per_row(spec: ModelSpec) -> int:
    """The most that one row has at once, before the logits."""
    layer = max(
        _mixer(each.mixer) + _feed_forward(each.feed_forward, spec.hidden_size) for each in spec.layers
    )
    # The inputs of all layers are a table's row, plus a projection and its norm.
    layer_inputs = 3 * len(spec.layers) * spec.layer_inputs.size if spec.layer_inputs else 0
    return 5 * spec.hidden_size + layer + layer_inputs


def _mixer(mixer: Mixer) -> int:
    if isinstance(mixer, DeltaNet | ShortConvolution):
        # Each row may be a sequence, whose history is copied in float32.
        history = 2 * (mixer.convolution_width - 1) * mixer.channels
        if isinstance(mixer, ShortConvolution):
            return history + 7 * mixer.channels
        # Q, K and V come before and after the convolution, and Q and K again in float32. The output is
        # narrowed, normed and gated.
        keys, values = mixer.key_heads * mixer.key_size, mixer.value_heads * mixer.value_size
        return history + 2 * mixer.channels + 4 * keys + 6 * (values + mixer.value_heads)
    queries = mixer.heads * mixer.head_size
    if latent := mixer.latent:
        compressed = 2 * (mixer.head_size + (latent.query_rank or 0))
        return (
            compressed + 3 * queries + mixer.heads * (latent.key_size + latent.rope_size + latent.value_size)
        )
    return (9 if mixer.output_gate else 5) * queries


def _feed_forward(feed_forward: Mlp | Mixture, hidden_size: int) -> int:
    if isinstance(feed_forward, Mlp):
        return 3 * feed_forward.size
    # Quantized experts write their gates and ups, and only then gate them.
    routed = feed_forward.chosen * (feed_forward.mlp_size + max(2 * feed_forward.mlp_size, hidden_size) + 2)
    routing = 4 * feed_forward.count  # a logit for each expert, and a place in its list
    shared = feed_forward.shared_mlp
    return routed + routing + (3 * shared.size if shared else 0) + 4 * hidden_size * feed_forward.own_norms
