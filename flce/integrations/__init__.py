"""flce inside other libraries, built on its public functions alone."""
