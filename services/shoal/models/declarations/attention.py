"""The parameters of attention, plain and latent."""

import numpy as np
from numpy.typing import NDArray

from shoal.models.declarations.declarer import Declarer
from shoal.models.parameters import Role, Section, Selection
from shoal.models.spec import Attention, Latent
from shoal.models.weights import AttentionWeights, LatentWeights, Matrix, Vector


def declare_attention(here: Declarer[Matrix, Vector], spec: Attention) -> AttentionWeights[Matrix, Vector]:
    names, size = here.names, spec.head_size
    qkv = _qkv(here, spec)
    output = here.to_hidden(names.attention_output, Section(spec.heads, size), spec.output_bias)
    qk_norms = None
    if spec.qk_norm:
        query_norm = here.norm(names.qk_norms[0], spec.qk_norm, size)
        qk_norms = query_norm, here.norm(names.qk_norms[1], spec.qk_norm, size) if spec.has_cache else None
    sinks = here.split_vector(names.sinks, [Section(spec.heads)]) if spec.sinks else None
    return AttentionWeights(spec=spec, qkv=qkv, output=output, qk_norms=qk_norms, sinks=sinks)


def _qkv(here: Declarer[Matrix, Vector], spec: Attention) -> Matrix:
    size = spec.head_size
    queries = Section(spec.heads, 2 * size if spec.output_gate else size)
    stored = 1 if not spec.has_cache else 2 if spec.keys_as_values else 3
    sections = [queries, *[Section(spec.kv_heads, size)] * (stored - 1)]
    parts = here.from_hidden(here.names.qkv[:stored], sections, spec.qkv_bias)
    selections = [Selection(part) for part in range(len(parts))]
    if spec.has_cache and spec.keys_as_values:
        selections.append(selections[-1])
    if spec.output_gate:  # In the files, each head of Q is followed by its gates.
        selections[:1] = (
            Selection(0, queries.rows(range(size, 2 * size))),
            Selection(0, queries.rows(range(size))),
        )
    return here.matrix(
        parts,
        role=Role.QKV if spec.has_cache else Role.OTHER,
        selections=selections if len(selections) > len(parts) else (),
    )


def declare_latent_attention(
    here: Declarer[Matrix, Vector], spec: Attention, latent: Latent
) -> LatentWeights[Matrix, Vector]:
    names, hidden = here.names, here.spec.hidden_size
    # The operations' rope turns value i with value i + half. An interleaved one turns 2i with 2i + 1.
    rope_rows = np.arange(latent.rope_size)
    if latent.interleaved_rope:
        rope_rows = np.concatenate([rope_rows[::2], rope_rows[1::2]])
    queries = Section(spec.heads, latent.key_size + latent.rope_size)
    query_rows = np.concatenate(
        [queries.rows(range(latent.key_size)), queries.rows(rope_rows.tolist(), latent.key_size)]
    )
    latent_down = here.whole(names.latent_down, latent.rank + latent.rope_size, hidden, spec.qkv_bias)
    latent_rows = Selection(0, np.concatenate([np.arange(latent.rank), latent.rank + rope_rows]))

    queries_up = None
    if rank := latent.query_rank:
        queries_down = here.whole(names.queries_down, rank, hidden, spec.qkv_bias)
        down = here.matrix([latent_down, queries_down], selections=[latent_rows, Selection(1)])
        up = here.split_by_outputs(names.queries_up, [queries], rank)
        norm = here.norm(names.queries_norm, latent.norm, rank)
        queries_up = norm, here.matrix([up], selections=[Selection(0, query_rows)])
    else:
        direct = here.split_by_outputs(names.qkv[0], [queries], hidden)
        down = here.matrix([latent_down, direct], selections=[latent_rows, Selection(1, query_rows)])

    expanded = Section(spec.heads, latent.key_size + latent.value_size)
    latent_up = here.split_by_outputs(names.latent_up, [expanded], latent.rank)

    def for_each_head(rows: NDArray[np.int64], transposed: bool) -> Matrix:
        selections = [Selection(0, rows)]
        return here.matrix(
            [latent_up], transposed=transposed, role=Role.UNROUNDED, selections=selections, heads=spec.heads
        )

    return LatentWeights(
        spec=spec,
        latent=latent,
        down=down,
        latent_norm=here.norm(names.latent_norm, latent.norm, latent.rank),
        queries_up=queries_up,
        # dot(query, matrix @ latent) is dot(matrix.T @ query, latent), so no key is ever expanded.
        queries_to_latent=for_each_head(expanded.rows(range(latent.key_size)), transposed=True),
        latent_to_values=for_each_head(expanded.rows(range(latent.value_size), latent.key_size), False),
        output=here.to_hidden(
            names.attention_output, Section(spec.heads, latent.value_size), spec.output_bias
        ),
    )
