class BenchError(Exception):
    """An error that the user can fix. The command line and the gate show it as one line."""


class WriteError(BenchError, OSError):
    """A file that cannot be written, under the name that the user gave it."""
