"""The arithmetic. `interface.py` is the seam, and each folder is a back end behind it."""
