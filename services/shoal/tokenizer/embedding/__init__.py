"""Embed and Rerank: from texts to jobs of inputs, and from the workers' vectors to the reply."""
