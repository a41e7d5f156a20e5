"""What a call will do, from shapes, dtypes and options alone. Nothing here imports Triton."""
