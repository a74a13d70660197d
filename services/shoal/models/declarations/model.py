"""The parameters around the layers, and those of a layer around its mixer and its feed-forward part."""

from dataclasses import replace

import numpy as np

from shoal.models.declarations.attention import declare_attention, declare_latent_attention
from shoal.models.declarations.declarer import Declarer
from shoal.models.declarations.feed_forward import declare_feed_forward
from shoal.models.declarations.recurrent import declare_delta_net, declare_short_convolution
from shoal.models.parameters import Role, Selection, Sharding
from shoal.models.spec import DeltaNet, Layer, LayerInputs, Mixer, Mlp, ShortConvolution
from shoal.models.weights import (
    LayerInputSources,
    LayerInputWeights,
    LayerWeights,
    Matrix,
    MixerWeights,
    MlpWeights,
    ModelWeights,
    NormWeights,
    Vector,
)


def declare_model(model: Declarer[Matrix, Vector]) -> ModelWeights[Matrix, Vector]:
    spec, names, hidden = model.spec, model.names, model.spec.hidden_size
    # The largest tensors come first, while a loader has most room for the copy that it is reading.
    embedding = head = model.table(names.embedding, spec.vocab_size, hidden, Sharding.VOCABULARY)
    if not spec.tied_embeddings:
        head = model.table(names.head, spec.vocab_size, hidden, Sharding.VOCABULARY)
    positions = _positions(model) if spec.learned_positions else None
    token_types = None
    if spec.token_types:
        token_types = model.table(
            names.token_types, spec.token_types, hidden, Sharding.WHOLE, role=Role.UNROUNDED
        )
    layer_inputs = _layer_input_sources(model, spec.layer_inputs) if spec.layer_inputs else None
    layers = [_layer(model.within(f"{names.layers}.{at}"), layer) for at, layer in enumerate(spec.layers)]
    final_norm = model.norm(names.final_norm, spec.final_norm)
    score_head = _score_head(model, spec.pooling.head) if spec.pooling and spec.pooling.head else None
    return ModelWeights(embedding, head, positions, layer_inputs, layers, final_norm, token_types, score_head)


def _positions(model: Declarer[Matrix, Vector]) -> Matrix:
    rows, skipped = model.spec.learned_positions, model.spec.skipped_positions
    used = [Selection(0, np.arange(skipped, rows))] if skipped else []
    return model.table(model.names.positions, rows, model.spec.hidden_size, Sharding.WHOLE, selections=used)


def _score_head(model: Declarer[Matrix, Vector], spec: Mlp) -> MlpWeights[Matrix]:
    up, down = model.names.score_head
    return MlpWeights(
        spec,
        model.matrix([model.whole(up, spec.size, model.spec.hidden_size, spec.bias)], role=Role.UNROUNDED),
        model.matrix([model.whole(down, 1, spec.size, spec.bias)], role=Role.UNROUNDED),
    )


def _layer(here: Declarer[Matrix, Vector], layer: Layer) -> LayerWeights[Matrix, Vector]:
    names, inputs = here.names, here.spec.layer_inputs
    after_mixer, after_feed_forward = names.output_norms
    return LayerWeights(
        mixer_norm=here.norm(names.mixer_norm, layer.norm),
        feed_forward_norm=here.norm(names.feed_forward_norm, layer.norm),
        mixer=_mixer(here, layer.mixer),
        feed_forward=declare_feed_forward(here, layer.feed_forward, layer.norm),
        output_norms=(here.norm(after_mixer, layer.norm), here.norm(after_feed_forward, layer.norm))
        if layer.output_norms
        else None,
        own_input=_layer_input(here, inputs) if inputs else None,
        scale=here.vector(names.layer_scale, 1, neutral=1) if layer.scaled else None,
    )


def _mixer(here: Declarer[Matrix, Vector], mixer: Mixer) -> MixerWeights[Matrix, Vector]:
    if isinstance(mixer, DeltaNet):
        return declare_delta_net(here, mixer)
    if isinstance(mixer, ShortConvolution):
        return declare_short_convolution(here, mixer)
    if mixer.latent:
        return declare_latent_attention(here, mixer, mixer.latent)
    return declare_attention(here, mixer)


def _layer_input_sources(
    model: Declarer[Matrix, Vector], inputs: LayerInputs
) -> LayerInputSources[Matrix, Vector]:
    """The model's formula is (table * sqrt(size) + norm(projection / sqrt(hidden size))) / sqrt(2).

    Its constants are folded in here. Dividing a norm's input by c equals multiplying its epsilon by c * c.
    """
    spec, names, width = model.spec, model.names, len(model.spec.layers) * inputs.size
    norm = replace(inputs.norm, epsilon=inputs.norm.epsilon * spec.hidden_size)
    table = model.table(names.layer_inputs_table, spec.vocab_size, width, Sharding.VOCABULARY)
    projection = model.matrix([model.whole(names.layer_inputs_projection, width, spec.hidden_size)])
    scale = model.vector(f"{names.layer_inputs_norm}.weight", inputs.size, 1, lambda w: w * 2**-0.5)
    return LayerInputSources(
        table=table,
        table_scale=(inputs.size / 2) ** 0.5,
        projection=projection,
        norm=NormWeights(norm, scale, None),
    )


def _layer_input(here: Declarer[Matrix, Vector], inputs: LayerInputs) -> LayerInputWeights[Matrix, Vector]:
    names, hidden = here.names, here.spec.hidden_size
    return LayerInputWeights(
        gates=here.matrix([here.whole(names.layer_input_gates, inputs.size, hidden)]),
        output=here.matrix([here.whole(names.layer_input_output, hidden, inputs.size)]),
        norm=here.norm(names.layer_input_norm, inputs.norm),
    )
