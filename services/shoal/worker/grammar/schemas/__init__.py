"""Holds an answer to a JSON Schema. All of this runs in the grammar's own process.

`reading.py` brings a schema of any draft into one form. `rewriting.py` writes that in the keywords that
llguidance takes, and lists the gaps: the keywords that the grammar then does not hold. `validation.py` checks
a finished document when there are gaps. `embedded.py` puts the three together for one `%json`.
"""
