"""How the stages of a plan run: as a program of kernels and products, or in PyTorch."""
