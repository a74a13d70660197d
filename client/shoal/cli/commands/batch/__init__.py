"""`shoal batch`: a file of requests in, and a file of results out, in the same order.

`command.py` opens both, and `source.py` notices if the input changes. `lines.py` makes calls of a line and a
result of their answers, and `runner.py` keeps many lines in flight. `output.py` appends the results, and
knows from their `digests.py` how far an earlier run came.
"""
