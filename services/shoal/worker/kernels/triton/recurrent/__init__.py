"""The mixers that keep a state for each sequence, in place of a KV cache."""
