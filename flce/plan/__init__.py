"""Policy: which schedule and which chunks. It asks the backend for sizes and costs."""
