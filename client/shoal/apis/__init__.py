"""Translates the HTTP APIs' JSON to and from the protos, for both the tokenizer and `shoal batch`.

Each API has a folder, in which a body becomes a `Query` of GenerateRequests, and a `Reply` writes their
completions back in that API's shape. In `pooling/`, each API translates one request and its response.
`endpoints.py` lists them all, and the other modules hold what several APIs share.
"""
