"""The gradient products in FP8: the tail of each softmax, beside its few large terms."""
