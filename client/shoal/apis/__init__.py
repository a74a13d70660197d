"""The HTTP APIs' JSON, to and from the protos. It has no transport: the port and `shoal batch` share it.

Each API has a folder, in which a body becomes a `Query` of GenerateRequests, and a `Reply` writes their
completions back in that API's shape. `endpoints.py` lists them all.
"""
