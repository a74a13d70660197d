"""GGUF, llama.cpp's format: one file, or a few parts, with a model's config, tokenizer and tensors.

`model.py` presents it to the rest of Shoal as a folder of the same model would appear.
"""
