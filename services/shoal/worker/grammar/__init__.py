"""Constraints, compiled by llguidance into masks of the tokens that may come next.

In the worker, `guides.py` serves each request, from a `process.py` in the `pool.py`. Each of those processes
runs `sandbox.py`: `lark.py` and `matchers.py` compile the grammar, and `positions.py` follows a sequence.
"""
