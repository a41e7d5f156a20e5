class BenchError(Exception):
    """Something the user can put right. The command line and the gate show it as one line."""


class WriteError(BenchError, OSError):
    """A file that cannot be written, under the name that the user gave it."""
