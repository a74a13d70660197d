"""The tokenizer service: it serves the public APIs, and turns text into tokens and tokens into text."""
