"""The backends that run in PyTorch as they go: "torch", "compile", and all of `linear_jsd`."""
