"""Kernels over rows of logits, and over one number a token."""
