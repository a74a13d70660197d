"""Declares each of a model's parameters, once.

`build_weights` walks the declarations and hands each to its caller. The decoder loads them, and
`list_parameters` collects them for checking files, hashing, random weights, sharding and memory sums.
"""

from collections.abc import Callable

from shoal.models.declarations.declarer import Declarer, Preparation
from shoal.models.declarations.model import declare_model
from shoal.models.parameters import LinearParameters, Parameter
from shoal.models.spec import ModelSpec
from shoal.models.weights import Matrix, ModelWeights, Vector


def build_weights(
    spec: ModelSpec,
    make_matrix: Callable[[LinearParameters], Matrix],
    make_vector: Callable[[Parameter, Preparation | None], Vector],
) -> ModelWeights[Matrix, Vector]:
    return declare_model(Declarer(spec, make_matrix, make_vector))


def list_parameters(spec: ModelSpec) -> dict[str, Parameter]:
    found: list[Parameter | None] = []
    build_weights(
        spec, lambda linear: found.extend(sum(linear.parts, ())), lambda each, _: found.append(each)
    )
    return {each.name: each for each in found if each}


def list_matrices(spec: ModelSpec) -> list[LinearParameters]:
    """The model's matrices, in the order in which `build_weights` asks for them."""
    found: list[LinearParameters] = []
    build_weights(spec, found.append, lambda *_: None)
    return found
