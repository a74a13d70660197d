"""Matrix products, of floats or of quantized weights.

`dense` and `experts` turn a model's matrices into launches, and `routing` chooses each row's experts. Each
launch is a `product`: a call of the one `kernel`, which unpacks its weights with `dequantizing`. `tiles`
lists the ways to divide a product, and `tile_choices` keeps the way that `tuning` found fastest.
"""
