"""Sampling on the device.

`draws` packs what each row asks for, and `edits` applies its biases, penalties and mask. `sampler` then draws
and scores the tokens, with the passes over a row of logits that are in `scans`.
"""
