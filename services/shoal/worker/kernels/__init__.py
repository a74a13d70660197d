"""The arithmetic. `operations.py` and `backend.py` are the interface, and each folder implements it."""
