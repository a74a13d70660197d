"""Reads tool calls out of a reply, and writes the grammars that enforce them."""
