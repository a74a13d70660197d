"""Translates the HTTP APIs' JSON to and from the protos, for both the tokenizer and `shoal batch`.

Each API has a folder, in which a body becomes a `Query` of GenerateRequests, and a `Reply` writes their
completions back in that API's shape. `embeddings.py` and `rerank.py` each translate one request and its
response. `endpoints.py` lists them all.
"""
