"""Sampled gradients: the draw in forward, and dgrad and wgrad over its lists in backward."""
