"""How the products of a plan run: in Triton, or in PyTorch around a pair of row steps."""
