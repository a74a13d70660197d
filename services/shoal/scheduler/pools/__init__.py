"""The cluster's pools: which there are, how workers and tokenizers find theirs, and what tokenizers serve."""
