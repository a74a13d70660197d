"""One module for each operation. `operation.py` says what a module declares, and `table.py` lists them."""
