"""LoRA adapters: the slots that hold them, and the kernels that add their updates to a product.

A plain matrix has `matrix_slots` and `low_rank`, whose rows `plan` groups by slot. A stack of experts or of
heads has `stack_slots` and `stacked_low_rank`.
"""
