"""Continuous batching over a paged KV cache. It imports neither torch nor gRPC, and knows no model.

`loop.py` runs steps, and reports its `load.py`. `planner.py` chooses each step's rows, and takes their pages
from `kv_cache.py`. How one sequence advances is in `decoding.py`, `speculation/` or `diffusion.py`. For a
hybrid model, `recurrence.py` plans each step's slots of state, with `snapshot_policy.py` and `state_pool.py`.
`adapter_slots.py` decides which LoRA adapters can run. `pooling.py` is for embedders and rerankers.
"""
