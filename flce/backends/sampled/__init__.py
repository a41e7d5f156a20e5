"""Sampled gradients. `portable` defines the method; `draw` and `sparse` run it in Triton."""
