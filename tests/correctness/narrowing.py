"""Run the FP8 GEMMs on calls that are too small for them to pay."""

import contextlib
from unittest import mock

from budgets import forget_plans

from flce.backends import fp8

FP8 = {"grad_precision": "fp8"}


@contextlib.contextmanager
def fp8_at_any_size():
    try:
        with mock.patch.multiple(fp8, _LEAST_HIDDEN=0, is_quicker=lambda *_: True):
            forget_plans()
            yield
    finally:
        forget_plans()
