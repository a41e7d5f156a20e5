"""The perf gate: a pytest plugin over pytest-benchmark that fails when a case regresses.

The modules that measure use relative imports and nothing else of flce: `base_main.py` loads them
into a process where `flce` is another revision.
"""
