"""How each kind of operation splits into chunks, and the kernel that runs one."""

from shoal.worker.kernels.cpu.attention import attend, count_stretches, fold_stretches
from shoal.worker.kernels.cpu.experts import gather, route, scatter, sort_by_expert
from shoal.worker.kernels.cpu.jit import inlined, kernel
from shoal.worker.kernels.cpu.layout import lay_out
from shoal.worker.kernels.cpu.linear import count_projection_chunks, project
from shoal.worker.kernels.cpu.records import Kind, Record, model_at, rows_at
from shoal.worker.kernels.cpu.rowwise import CHUNK_ROWS, angles, embed, keep_logit_row, norm, rotate_and_store
from shoal.worker.kernels.cpu.sampler import sample
from shoal.worker.kernels.cpu.vectors import Pointer, floats


@kernel
def count_chunks(op: Record) -> int:
    rows, kv_heads = rows_at(op.rows), model_at(op.model).kv_heads
    chunks: int = -(-rows.count // CHUNK_ROWS)
    if op.kind == Kind.PROJECT or op.kind == Kind.PROJECT_GATED or op.kind == Kind.PROJECT_ONTO:
        chunks = count_projection_chunks(op)
    elif op.kind == Kind.ATTEND:
        chunks = rows.span_count * kv_heads * count_stretches(op)
    elif op.kind == Kind.FOLD_STRETCHES:
        chunks = rows.count * kv_heads if count_stretches(op) > 1 else 0
    elif op.kind == Kind.ROTATE_AND_STORE:
        chunks *= kv_heads
    elif op.kind == Kind.SAMPLE:
        chunks = rows.count
    elif op.kind == Kind.LAY_OUT or op.kind == Kind.SORT_BY_EXPERT:
        chunks = 1
    return chunks


@inlined
def run_chunk(op: Record, chunk: int, chunks: int, scratch: Pointer) -> None:
    if op.kind == Kind.PROJECT or op.kind == Kind.PROJECT_GATED or op.kind == Kind.PROJECT_ONTO:
        project(op, chunk, chunks, scratch)
    elif op.kind == Kind.ATTEND:
        attend(op, chunk, scratch)
    elif op.kind == Kind.FOLD_STRETCHES:
        fold_stretches(op, chunk, scratch)
    elif op.kind == Kind.SAMPLE:
        sample(op, chunk, scratch)
    elif op.kind == Kind.LAY_OUT:
        lay_out(op)
    elif op.kind == Kind.SORT_BY_EXPERT:
        sort_by_expert(op)
    else:
        _run_rows(op, chunk, scratch)


@kernel
def _run_rows(op: Record, chunk: int, scratch: Pointer) -> None:
    count = rows_at(op.rows).count
    blocks = -(-count // CHUNK_ROWS)
    first = chunk % blocks * CHUNK_ROWS
    for row in range(first, min(first + CHUNK_ROWS, count)):
        if op.kind == Kind.NORM:
            source = floats(op.source) + row * op.source_stride
            target = floats(op.target) + row * op.target_stride
            norm(source, target, op.width, floats(op.weight), model_at(op.model).norm_epsilon)
        elif op.kind == Kind.ROTATE_AND_STORE:
            rotate_and_store(op, row, chunk // blocks, scratch)
        elif op.kind == Kind.EMBED:
            embed(op, row, scratch)
        elif op.kind == Kind.ANGLES:
            angles(op, row)
        elif op.kind == Kind.ROUTE:
            route(op, row, scratch)
        elif op.kind == Kind.SCATTER:
            scatter(op, row)
        elif op.kind == Kind.GATHER:
            gather(op, row)
        else:
            keep_logit_row(op, row)
