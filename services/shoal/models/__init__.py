"""What a model is, as plain values. Nothing here reads a file or runs a model.

A module in `families/` reads a config (`config.py`), mostly with `parts.py`, and returns a spec (`spec.py`).
From the spec, `declarations/` lists every tensor that the model needs (`parameters.py`), and arranges them
for the decoder (`weights.py`). `gguf_metadata.py` turns a GGUF file's metadata into a config first.
docs/extending.md shows how to add a family.
"""
