"""The parameters of an MLP, and of a mixture of experts."""

from shoal.models.declarations.declarer import Declarer
from shoal.models.parameters import Role, Section
from shoal.models.spec import Mixture, Mlp, Norm
from shoal.models.weights import (
    BranchNorms,
    FeedForwardWeights,
    Matrix,
    MixtureWeights,
    MlpWeights,
    NormWeights,
    Vector,
)


def declare_feed_forward(
    here: Declarer[Matrix, Vector], spec: Mlp | Mixture, norm: Norm
) -> FeedForwardWeights[Matrix, Vector]:
    names = here.names
    if isinstance(spec, Mlp):
        return FeedForwardWeights(mlp=_mlp(here.within(names.mlp), spec))
    gate = here.whole(names.shared_gate, 1, here.spec.hidden_size)
    return FeedForwardWeights(
        mixture=_mixture(here, spec),
        mlp=_mlp(here.within(names.shared_experts), spec.shared_mlp) if spec.shared_mlp else None,
        mlp_gate=here.matrix([gate], role=Role.UNROUNDED) if spec.shared_gate else None,
        branch_norms=_branch_norms(here, norm) if spec.own_norms else None,
    )


def _mlp(here: Declarer[Matrix, Vector], spec: Mlp) -> MlpWeights[Matrix]:
    inner = Section(spec.size)
    up = here.from_hidden(here.names.gate_up, [inner] * (1 + spec.gated), spec.bias)
    return MlpWeights(
        spec, here.matrix(up, gated=spec.gated), here.to_hidden(here.names.down, inner, spec.bias)
    )


def _mixture(here: Declarer[Matrix, Vector], spec: Mixture) -> MixtureWeights[Matrix, Vector]:
    names, expert = here.names, spec.expert
    router = here.whole(names.router, spec.count, here.spec.hidden_size, spec.linear_biases)
    return MixtureWeights(
        spec,
        here.matrix([router], role=Role.UNROUNDED),
        here.vector(names.ranking_bias, spec.count) if spec.biased else None,
        [_mlp(here.within(f"{names.experts}.{number}"), expert) for number in range(spec.count)],
        here.vector(names.expert_scales, spec.count, neutral=1) if spec.expert_scales else None,
    )


def _branch_norms(here: Declarer[Matrix, Vector], norm: Norm) -> BranchNorms[Vector]:
    names, hidden = here.names, here.spec.hidden_size
    router_scale = here.vector(names.router_scale, hidden, 1, lambda stored: stored * hidden**-0.5)
    return BranchNorms(
        router_input=NormWeights(norm, router_scale, None),
        experts_input=here.norm(names.experts_input_norm, norm),
        experts_output=here.norm(names.experts_output_norm, norm),
        mlp_output=here.norm(names.shared_output_norm, norm),
    )
