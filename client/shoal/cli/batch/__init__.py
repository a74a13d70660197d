"""`shoal batch`: a file of requests in, and a file of results out, in the same order.

`command.py` opens both. `lines.py` makes calls of a line and a result of their answers, `runner.py` keeps
many lines in flight, and `output.py` appends the results and knows how far an earlier run came.
"""
