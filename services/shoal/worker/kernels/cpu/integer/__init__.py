"""Products of quantized weights, in integers.

Each row of activations is rounded to int8 by itself, in the same groups as the weights. Then, group by group:

    sum += (levels . activations' levels) * (scale * activations' scale) + offset * activations' total

The dot product is exact, so every instruction that computes it gives the same integer. The groups are added
in order. So a row's result depends on neither the other rows, nor the tile, nor the instruction.

There are too many forms of weights to compile ahead, so each form's kernels are compiled when first needed.
"""
