"""The models that this tokenizer serves, each with its files and its stream, as the catalog lists them."""
