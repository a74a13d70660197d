"""Tensor parallelism: one model over several processes, which are its ranks.

Rank 0 is the worker's own process. Its device is `leader.py`, which repeats each step and each change of
weights to the others. `ranks.py` starts those, `follower.py` runs in them, and `heartbeat.py` watches them.
Every rank holds a `shard.py`: a narrower decoder, over the weights that `sharding.py` gives it.
"""
