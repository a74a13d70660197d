"""The code that runs in a grammar's own process, and never in the worker's.

`serving.py` answers the worker's commands. `lark.py` writes the constraint as a Lark grammar, `matchers.py`
compiles that grammar, and `positions.py` follows each sequence through it.
"""
