"""The tuned CPU path: Numba kernels, compiled for the host's vector unit.

The decoder's calls are recorded once as a program (`program.py`). A program is a list of `operations/`, each
of which splits into independent chunks. A step is then one call, without the GIL, in which the threads of
`thread_pool.py` work through the chunks of one operation after another.

Every sum has one order, fixed by the model's shape and by a token's position. Tiles, chunks and threads
decide only who computes a sum and when, so no bit of a result depends on them.
"""
