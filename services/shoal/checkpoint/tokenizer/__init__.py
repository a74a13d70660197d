"""The tokenizer of a checkpoint that is a folder, and the bytes that any tokenizer's tokens stand for."""
