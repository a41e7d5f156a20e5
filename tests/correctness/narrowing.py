"""Run the FP8 products on calls that are too small for them to pay."""

import contextlib
from unittest import mock

from flce.plan import fp8
from flce.plan.linear import plan_linear
from flce.plan.objective import plan_objective

FP8 = {"grad_precision": "fp8"}


@contextlib.contextmanager
def fp8_at_any_size():
    try:
        with mock.patch.multiple(fp8, _LEAST_HIDDEN=0, is_quicker=lambda *_: True):
            _forget_plans()
            yield
    finally:
        _forget_plans()


def _forget_plans():
    plan_linear.cache_clear()
    plan_objective.cache_clear()
