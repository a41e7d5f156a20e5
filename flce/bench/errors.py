class BenchError(Exception):
    """Something the user can put right. The command line and the gate show it as one line."""
