"""The table of operations. An operation's kind is its place in the table, and kernels dispatch on that."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shoal.worker.kernels.cpu.native.vectors import I64
from shoal.worker.kernels.cpu.operations import (
    adapted_heads,
    adapted_linear,
    attention,
    convolution,
    delta_rule,
    elementwise,
    embedding,
    experts,
    integer_linear,
    linear,
    norm,
    pooling,
    residual,
    rotation,
    sampling,
    step_layout,
    whole_attention,
)
from shoal.worker.kernels.cpu.operations.operation import CpuOperation

OPERATIONS: tuple[type[CpuOperation], ...] = (
    adapted_heads.UpdateHeads,
    adapted_linear.FinishAdaptedProduct,
    adapted_linear.ReduceRows,
    adapted_linear.StartAdaptedProduct,
    attention.Attend,
    attention.MergePartitions,
    convolution.Convolve,
    delta_rule.ComputeDeltaFactors,
    delta_rule.DeltaRule,
    elementwise.Cap,
    elementwise.Gate,
    elementwise.Scale,
    embedding.Embed,
    embedding.EmbedIntegers,
    experts.Gather,
    experts.Route,
    experts.Scatter,
    experts.SortByExpert,
    integer_linear.ProjectIntegers,
    integer_linear.RoundRows,
    linear.Project,
    norm.Normalize,
    pooling.PoolRows,
    residual.Add,
    residual.Copy,
    rotation.ComputeAngles,
    rotation.RotateAndStore,
    rotation.StoreLatent,
    sampling.Sample,
    step_layout.LayOut,
    whole_attention.AttendInPlace,
)


def _dispatcher(method: str, result: Any) -> Callable[..., Any]:
    """Gives dispatch(kind, address, arguments), which calls that method of the operation at the address."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind, address, arguments = values
        returned = cgutils.alloca_once(builder, context.get_value_type(result))
        switch = builder.switch(kind, done := builder.append_basic_block())
        for number, operation in enumerate(OPERATIONS):
            switch.add_case(I64(number), case := builder.append_basic_block())
            builder.position_at_end(case)
            callee = types.Dispatcher(getattr(operation, method))
            call = callee.get_call_type(
                context.typing_context, (operation.numba_type, *signature.args[2]), {}
            )
            struct = builder.inttoptr(address, I64.as_pointer())
            value = context.get_function(callee, call)(
                builder, [struct, *cgutils.unpack_tuple(builder, arguments)]
            )
            builder.store(context.cast(builder, value, call.return_type, result), returned)
            builder.branch(done)
        builder.position_at_end(done)
        return builder.load(returned)

    def declare(_: Any, kind: Any, address: Any, arguments: Any) -> Any:
        return result(types.int64, types.int64, arguments), generate

    return intrinsic(declare)  # type: ignore[no-any-return]


count_chunks, run_chunk = _dispatcher("count_chunks", types.int64), _dispatcher("run", types.none)
