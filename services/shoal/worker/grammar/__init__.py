"""Constraints, compiled by llguidance into masks of the tokens that may come next."""
