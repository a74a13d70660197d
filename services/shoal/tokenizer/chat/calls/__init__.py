"""Reads tool calls out of a reply, and writes the grammars that enforce them.

A format is either `JsonCalls` or `NamedCalls`, and each of those has a reader and Lark rules here. The rules
cover a call's markers and its tool's name. For the arguments they only quote the tool's schema, which the
worker turns into rules (`worker/grammar/schemas/`), since that work needs the limits of its sandbox.
"""
