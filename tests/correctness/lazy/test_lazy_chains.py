"""Random chains of the operations that lazy logits follow, against real logits."""

import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_near
from patched import lazy_linear

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
NUMBERS = [float, int, bool, np.float64, np.float32, np.float16, np.int64, np.int8, np.uint8]
IN_PLACE = {
    operator.add: operator.iadd,
    operator.sub: operator.isub,
    operator.mul: operator.imul,
    operator.truediv: operator.itruediv,
}
BOUNDS = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


class Chain:
    """The same seed gives the same operations and operands, on whatever logits."""

    def __init__(self, seed):
        self.choose, self.trained = random.Random(seed), []

    def values(self, count, whole, signed):
        sizes = [1, 2, 3] if whole else [0.7, 0.9, 1.3]  # their reciprocals are not exact
        signs = [1, 1, -1] if signed else [1]
        return [self.choose.choice(sizes) * self.choose.choice(signs) for _ in range(count)]

    def operand(self, z, without_bool):
        kinds = [*FLOATS, *FLOATS, *INTEGERS, *NUMBERS]
        kind = self.choose.choice(
            [k for k in kinds if not without_bool or k not in (bool, torch.bool)]
        )
        signed = kind not in (torch.uint8, np.uint8)
        if kind in NUMBERS:
            return kind(*self.values(1, isinstance(kind(1), int | np.integer), signed))
        shape = torch.Size(self.choose.choice([(), (1,), z.shape[-1:], (1, z.shape[-1])]))
        values = self.values(shape.numel(), kind in INTEGERS, signed)
        operand = torch.tensor(values, dtype=torch.float64).to(kind).reshape(shape)
        if kind in FLOATS and shape.numel() > 1:  # a scalar's gradient may cancel to nothing
            self.trained.append(operand.requires_grad_())
        return operand

    def arithmetic(self, z):
        operation = self.choose.choice(list(IN_PLACE))
        operand = self.operand(z, without_bool=operation is operator.sub)
        form = self.choose.choice(["left", "right", "in place"])
        if form == "in place":
            z = z.clone()
            IN_PLACE[operation](z, operand)  # the name is not bound anew
            return z
        swaps = operation in (operator.add, operator.mul) and not isinstance(operand, np.generic)
        return operation(operand, z) if form == "right" and swaps else operation(z, operand)

    def with_itself(self, z):
        return self.choose.choice([lambda: z + z / 3, lambda: z - 0.3 * z.detach()])()

    def index(self, z):
        rows, tokens = len(z), z.shape[:-1]
        picked = [self.choose.randrange(rows) for _ in range(rows)]
        mask = np.array([self.choose.random() < 0.8 for _ in range(tokens.numel())])
        mask[0] = True
        mask, classes = mask.reshape(tuple(tokens)), slice(max(z.shape[-1] - 1, 8))
        everything = (slice(None),) * len(tokens)
        indices = [
            mask, torch.tensor(mask), (mask, ...), (torch.tensor(mask), classes), (mask, classes),
            mask.reshape(rows, -1)[:, 0].tolist(), picked, np.array(picked),
            torch.tensor(picked, dtype=torch.int32), (None, np.int64(0), None), (..., classes),
            (True, *everything[1:], slice(3)), (*everything, classes, ...), (None, ...),
            (picked, ..., classes), (..., slice(None, None, 2), slice(None)),
        ]  # fmt: skip
        return z[self.choose.choice(indices)]

    def view(self, z):
        views = [
            lambda: z.flatten(0, -2),
            lambda: z.contiguous().view(1, -1, z.shape[-1]),
            lambda: z.unsqueeze(0).squeeze(0),
            lambda: z.double(),
            lambda: z.to("cpu", torch.promote_types(z.dtype, torch.float32)),
        ]
        return self.choose.choice(views)()

    def __call__(self, z):
        kinds = [self.arithmetic] * 4 + [self.with_itself, self.index, self.index, self.view]
        for link in self.choose.choices(kinds, k=5):
            z = link(z)
        if self.choose.random() < 0.3:
            z = self.index(torch.tanh(z / np.float32(2.7)) * np.float16(2.7))
        return z


def results(seed, linear, dtype, computed_in):
    generator, chain = torch.Generator().manual_seed(seed), Chain(seed)
    shapes = [(4, 5, 16), (13, 16), (13,)]
    head = [(torch.randn(shape, generator=generator) / 2).to(dtype) for shape in shapes]
    head = [each.to(computed_in).requires_grad_() for each in head]
    logits = chain(linear(*head))
    layout = logits.shape, logits.dtype
    logits = logits.reshape(-1, logits.shape[-1]).double()
    loss = F.cross_entropy(logits, torch.arange(len(logits)) % 8, label_smoothing=0.1)
    return layout, [loss.detach(), *torch.autograd.grad(loss, [*head, *chain.trained])]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_random_chains_with_operands_of_every_dtype(dtype, first_seed):
    for seed in range(first_seed, first_seed + 50):
        layout, ours = results(seed, lazy_linear, dtype, dtype)
        real_layout, real = results(seed, F.linear, dtype, dtype)
        exact = results(seed, F.linear, dtype, torch.float64)[1]
        assert layout == real_layout, seed
        for place, (actual, theirs, expected) in enumerate(zip(ours, real, exact, strict=True)):
            # An operand's gradient is rounded to its own dtype.
            bound = max(BOUNDS[dtype], BOUNDS[actual.dtype] if place > 3 else 0)
            assert_near(actual, expected, bound, theirs, f"result {place} of seed {seed}")


def random_index(choose, shape):
    def mask(*dimensions):
        return np.array(choose.choices([True, False], k=np.prod(dimensions))).reshape(dimensions)

    parts = [
        None, ..., True, 0, -1, np.int8(1), slice(None), slice(2), slice(1, None), [0, 1], [],
        (0, 1), range(2), [[0], [1]], np.array([1, 0]), torch.tensor(1), torch.tensor(True),
        mask(shape[0]), mask(shape[0]).tolist(), mask(*shape[:2]), mask(*shape[:2]).tolist(),
        torch.tensor(mask(*shape[:2])), mask(*shape[:2]).astype(np.uint8), mask(*shape),
    ]  # fmt: skip
    index = tuple(choose.choices(parts, k=choose.randint(1, 4)))
    return index[0] if len(index) == 1 else index


@pytest.mark.filterwarnings("ignore::UserWarning")  # some are deprecated, or need values
@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 3, 4)], ids=str)
def test_a_random_index_is_right(shape):
    """Where all sizes are equal, a part that lands on the wrong dimension raises nothing."""
    choose, followed = random.Random(0), 0
    head = torch.randn(*shape[:2], 8), torch.randn(shape[2], 8)
    for _ in range(2000):
        index = random_index(choose, shape)
        try:
            expected = F.linear(*head)[index]
        except (IndexError, RuntimeError):
            continue
        actual = lazy_linear(*head, strict=False)[index]
        followed += type(actual) is not torch.Tensor
        torch.testing.assert_close(actual.abs(), expected.abs(), msg=f"the index {index!r}")
    assert followed > 300
