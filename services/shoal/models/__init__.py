"""What a model is, as plain values. Nothing here reads a file or does arithmetic on tensors.

A module in `families/` turns a `config.py` into a `spec.py`. From the spec, `parameters.py` declares every
tensor that the model needs. docs/extending.md shows how to add a family.
"""
