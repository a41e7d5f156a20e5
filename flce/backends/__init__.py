"""The backends. Each states its buffers, its launches and their cost in one place."""
