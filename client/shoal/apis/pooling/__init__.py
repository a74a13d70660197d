"""The APIs of models that give a vector or a score for each input: /v1/embeddings and /v1/rerank."""
