"""The tiny model in numpy, for checks that need no torch: the cpu back end must never import it."""

import numpy as np

from shoal.checkpoint.tensors import Tensor, join, widen
from shoal.models.declarations import build_weights
from shoal.models.parameters import LinearParameters
from shoal.models.weights import AttentionWeights, MlpWeights, NormWeights
from shoal.worker.doctor.trial_weights import TrialWeights
from shoal.worker.doctor.workload import TrialWorkload


def plain_logits(workload: TrialWorkload) -> Tensor:
    """What `workload.run` should give. The model must have Llama's form."""
    source = TrialWeights(workload.spec)

    def matrix(linear: LinearParameters) -> Tensor:
        return widen(join([source.read(weight.name) for weight, _ in linear.parts]))

    weights = build_weights(workload.spec, matrix, lambda parameter, _: source.read(parameter.name))
    logits = []
    for tokens in workload.tokens:
        x = weights.embedding[tokens]
        for layer in weights.layers:
            assert isinstance(layer.mixer, AttentionWeights)
            assert layer.feed_forward.mlp
            x = x + _attention(_norm(x, layer.mixer_norm), layer.mixer)
            x = x + _mlp(_norm(x, layer.feed_forward_norm), layer.feed_forward.mlp)
        logits.append(_norm(x, weights.final_norm) @ weights.head.T)
    return np.array([logits[number][at] for number, at in workload.logit_places])


def _norm(x: Tensor, weights: NormWeights[Tensor]) -> Tensor:
    normed: Tensor = x / np.sqrt(np.square(x).mean(1, keepdims=True) + weights.spec.epsilon)
    return normed * weights.scale


def _mlp(x: Tensor, weights: MlpWeights[Tensor]) -> Tensor:
    gates, ups = np.split(x @ weights.up.T, 2, 1)
    activated: Tensor = gates / (1 + np.exp(-gates)) * ups
    return activated @ weights.down.T


def _attention(x: Tensor, weights: AttentionWeights[Tensor, Tensor]) -> Tensor:
    spec = weights.spec
    assert spec.rope
    angles = np.outer(np.arange(len(x)), spec.rope.frequencies(spec.head_size))

    def rotated(heads: Tensor) -> Tensor:
        """Value i and value i + half are the parts of one complex number."""
        real, imaginary = np.split(heads, 2, 2)
        turned = (real + 1j * imaginary) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], 2)

    heads = (x @ weights.qkv.T).reshape(len(x), -1, spec.head_size).swapaxes(0, 1)
    keys, values = (each.repeat(spec.group_size, 0) for each in np.split(heads[spec.heads :], 2))
    shares = np.tril(np.exp(rotated(heads[: spec.heads]) @ rotated(keys).swapaxes(1, 2) * spec.scale))
    attended: Tensor = (shares / shares.sum(2, keepdims=True)) @ values
    return attended.swapaxes(0, 1).reshape(len(x), -1) @ weights.output.T
