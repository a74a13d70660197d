"""`shoal batch`: a file of requests in, and a file of results out, in the same order.

`command.py` opens both files, and `source.py` notices if the input changes. `lines.py` turns a line into
requests, and `results.py` their responses into a result. `runner.py` keeps many lines in flight. `output.py`
appends the results, and tells from their digests (`digests.py`) how far an earlier run came.
"""
