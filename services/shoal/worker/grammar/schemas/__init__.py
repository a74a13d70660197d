"""Enforces a JSON Schema on an answer. All of this runs in the grammar's own process.

`reading.py` brings a schema of any draft into one form. `rewriting.py` writes that in the keywords that
llguidance takes, and lists the gaps: the keywords that the grammar then does not enforce. `validation.py`
checks a finished document when there are gaps. `embedded.py` puts the three together for one `%json`.

A *strict* schema is enforced in full or refused. A *lenient* one, of a tool that is not strict, is never
refused: what the grammar cannot enforce is reported to the caller instead.
"""
