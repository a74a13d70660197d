"""Constraints, compiled by llguidance into masks of the tokens that may come next.

A caller's grammar is untrusted computation. llguidance holds the GIL in most of its calls, and some of its
work has no limit. So llguidance never runs in the worker: each grammar has a process, which can be killed.

In the worker, `guides.py` serves each request, from a `process.py` in the `pool.py`. Each of those processes
runs `sandbox.py`: `lark.py` and `matchers.py` compile the grammar, and `positions.py` follows a sequence.
"""
