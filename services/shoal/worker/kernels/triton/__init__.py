"""The GPU back end: cuBLAS for dense products of floats, Triton for the rest, and CUDA graphs for decoding.

`backend` makes an `executor`, which runs the steps. `layout` packs a step into one array. `operations` reads
it there and launches the kernels, knowing only the step's padded shape, so a recording of those launches
serves every step of that shape. All that needs a card is in `devices`; without one, the same code runs
through Triton's interpreter.

Each folder has one family of kernels. The other kernels are in `rowwise`, `pooling` and `float8`.
"""
