"""A kernel that only decodes, so that a test can see each weight."""

import triton.language as tl

from shoal.worker.kernels.triton.decoding import decode_tile
from shoal.worker.kernels.triton.jit import kernel


@kernel
def decode_whole(descriptor, out, output_count: int, input_count: int, FORM: tl.constexpr):
    """Of a matrix of up to [4, 512]. It runs only in the interpreter."""
    outputs = tl.minimum(tl.arange(0, 4), output_count - 1)[:, None]
    inputs = tl.minimum(tl.arange(0, 512), input_count - 1)[None, :]
    tl.store(
        out + outputs * input_count + inputs, decode_tile(descriptor, outputs, inputs, tl.float32, *FORM)
    )
