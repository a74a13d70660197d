"""What a request costs the tokenizer, and the bounds on one request and on all of them together."""
