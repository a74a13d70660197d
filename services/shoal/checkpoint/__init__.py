"""Finds a model's files, and reads its config, tokenizer and tensors."""
