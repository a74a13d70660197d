"""Limits on the parts of a body."""

MAX_OBJECTS = 10_000  # in one array, such as messages
MAX_BODY_OBJECTS = 100_000  # of those that become a `BodyModel`, which takes about 600 bytes
MAX_BIASES = 32_768
MAX_CHOICES = 2_048  # of a list of prompts
MAX_INPUTS = 16_384  # to embed or to rerank
MAX_COPIED_BYTES = 2**26  # Each prompt of a list gets its own copy of the other parameters.
