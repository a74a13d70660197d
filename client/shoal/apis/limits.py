"""Limits on a body, checked before its parts are read."""

MAX_BIASES = 32_768
