"""Triton kernels, each beside its launcher. Every module here but `config` imports Triton.

A launcher returns a `Launch` and runs nothing. The kernels share these terms:

- X is the (N, H) input, and W the (V, H) weight. A class is a row of W.
- A chunk is a range of tokens, and a slice is a range of classes.
- A token is counted unless its target is `ignore_index`.
- E is exp(logits - shift), with one shift a row. It is laid out as (class tiles, rows, BLOCK_N).
- A rounding residual is a float32 value minus its stored 16-bit value. Arrays named `rounding`
  hold row sums of residuals, which `finish_dgrad` adds back to dX.
"""
