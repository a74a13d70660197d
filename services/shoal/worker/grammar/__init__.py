"""Constraints, compiled by llguidance into masks of the tokens that may come next.

A caller's grammar is untrusted computation. llguidance holds the GIL in most of its calls, and some of its
work has no limit. So llguidance never runs in the worker: each grammar has a process, which can be killed.

In the worker, `guides.py` serves each request. It takes the grammar's process (`process.py`) from `pool.py`,
which asks `fork_server.py` for new ones. The code in `sandbox/` and `schemas/` runs only in those processes.
"""
