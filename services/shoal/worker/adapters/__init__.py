"""A LoRA adapter's way from its source to a slot of the runner.

`copies.py` keeps a private copy of each of the cluster's adapters, in the folder of `copy_folder.py`.
`swaps.py` reads a copy when the engine has claimed a slot for it.
"""
