"""The public functions: argument checks, custom operators and autograd."""
