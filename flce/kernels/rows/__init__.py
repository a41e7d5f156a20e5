"""Kernels over rows of materialized logits, and over one value a token."""
