"""The losses over a linear head: they carry out a plan, and decide nothing."""
