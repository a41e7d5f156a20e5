"""Random programs over all the operations of lazy logits, against real logits, with gradients."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, GRADIENT_BOUND, assert_near
from patched import lazy_linear

import flce

CLASSES = 13  # no other dimension has this size, so a program can find the classes


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values)
        return values**3 / 50

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2 / 50


class Halved(torch.autograd.Function):
    """Its output is lazy, and its gradient is not that of its forward."""

    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


class Program:
    """The same seed gives the same operations, on whatever logits."""

    def __init__(self, seed, needs_values):
        self.choose, self.needs_values = random.Random(seed), needs_values

    def one_of(self, *options):
        return self.choose.choice(options)()

    def ids(self, shape, count=CLASSES):
        shape = torch.Size(shape)
        values = [self.choose.randrange(count) for _ in range(shape.numel())]
        return torch.tensor(values, dtype=torch.long, device=DEVICE).view(shape)

    def moved(self, z):
        axis = z.shape.index(CLASSES)
        tokens = [dim for dim in range(z.ndim) if dim != axis]
        if not tokens:
            return z[None]
        dim, last = self.choose.choice(tokens), z.movedim(axis, -1)
        size, mask = z.shape[dim], self.ids(last.shape[:-1], 3) > 0
        mask.view(-1)[0] = True
        moved = self.one_of(
            lambda: z.transpose(dim, axis),
            lambda: z.permute(self.choose.sample(range(z.ndim), z.ndim)),
            lambda: last.mT.mT.contiguous(),
            lambda: last.reshape(-1, CLASSES),
            lambda: z.unsqueeze(dim).clone(),
            lambda: self.choose.choice(z.split(2, dim)),
            lambda: self.choose.choice(torch.chunk(z, 2, dim=dim)),
            lambda: self.choose.choice(z.unbind(dim)),
            lambda: torch.cat(z.split(1, dim)[::-1], dim),
            lambda: torch.stack([z, z], self.choose.randrange(z.ndim)),
            lambda: z.narrow(dim, size // 2, size - size // 2),
            lambda: z.select(dim, -1),
            lambda: last[mask],
            lambda: last[self.ids([3], len(last))],
            lambda: last.index_select(0, self.ids([2], len(last))),
            lambda: z.detach() if self.choose.random() < 0.3 else z,
        )
        return moved if moved.shape.count(CLASSES) == 1 else z

    def changed(self, z):
        axis = z.shape.index(CLASSES)
        vector = self.ids([CLASSES if dim == axis else 1 for dim in range(z.ndim)]) / 9

        def assigned():
            copy = z.clone()
            copy[(*[slice(None)] * axis, [self.choose.randrange(CLASSES)])] = -2.5
            return copy

        return self.one_of(
            lambda: z / 1.3, lambda: -z, lambda: z + vector, lambda: z * (vector + 0.5),
            lambda: z.clone().mul_(0.7), lambda: z + 0.5 * z, assigned,
        )  # fmt: skip

    def computed(self, z, others):
        """Change `z` or a view of it in place, which every other view must see."""
        return self.one_of(
            lambda: z.sin(),
            lambda: Cubed.apply(z.clone()),
            lambda: Halved.apply(z),
            lambda: Cubed.apply(z),
            lambda: z.detach().mul_(0.9).shape and z,
            lambda: z.select(z.shape.index(CLASSES), 2).mul_(0.5).sum() * 0 + z,
            lambda: z.mul_(0.8),
            lambda: z.clamp_(-1, 1),
            lambda: z.narrow(0, 0, 1).sub_(0.3).shape and z,
            lambda: self.choose.choice(others).div_(1.1),
        )

    def question(self, z):
        axis = z.shape.index(CLASSES)
        dim, keepdim = self.choose.choice([axis, axis - z.ndim]), self.choose.random() < 0.5
        if self.choose.random() < 0.25:
            z = torch.tanh(z / 2) * 2
        shape = [
            self.choose.choice([1, 1, 2, 6]) if at == axis else n for at, n in enumerate(z.shape)
        ]
        any_form = self.one_of(
            lambda: z, lambda: z.log_softmax(dim), lambda: F.softmax(z, dim=dim),
            lambda: 2 * torch.log_softmax(z, dim).exp(),
        )  # fmt: skip
        flat = z.movedim(axis, -1).reshape(-1, CLASSES)
        return self.one_of(
            lambda: self.loss(z.movedim(axis, min(1, z.ndim - 1))),
            lambda: self.loss(z.movedim(axis, min(1, z.ndim - 1))),
            lambda: sum(self.loss(piece).sum() for piece in flat.split(3)),
            lambda: any_form.gather(dim, self.ids(shape)),
            lambda: any_form.take_along_dim(self.ids(shape), dim),
            lambda: flat[torch.arange(len(flat), device=DEVICE), self.ids([len(flat)])],
            lambda: z.logsumexp(dim, keepdim).square(),
            lambda: any_form.amax(dim, keepdim),
            lambda: torch.stack([x.to(z.dtype) for x in any_form.max(dim, keepdim)]),
            lambda: any_form.argmax(dim, keepdim=keepdim).to(z.dtype),
            lambda: self.top(any_form, dim),
            lambda: any_form.sum(dim, keepdim),
            lambda: any_form.mean(),
            lambda: -(z.softmax(dim) * z.log_softmax(dim)).sum(dim),
            lambda: (z * z.softmax(dim)).sum(dim),
        )

    def top(self, z, dim):
        """PyTorch breaks ties as it likes, so the indices are compared through their values."""
        values, indices = z.topk(self.choose.choice([1, 2, 5, CLASSES]), dim)
        return torch.stack([values, z.gather(dim, indices)])

    def loss(self, z):
        target = self.ids([n for at, n in enumerate(z.shape) if at != min(1, z.ndim - 1)])
        ignore_index = self.choose.choice([-100, 3])
        target = target.masked_fill(target % 4 == 3, ignore_index)
        target.view(-1)[0] = 1  # a mean over no tokens differs
        options = {
            "ignore_index": ignore_index,
            "reduction": self.choose.choice(["mean", "sum", "none"]),
            "weight": self.choose.choice([None, None, 1 + self.ids([CLASSES]).to(z.dtype)]),
        }
        return self.one_of(
            lambda: F.cross_entropy(z, target, **options),
            lambda: F.cross_entropy(z, target, label_smoothing=0.1, **options),
            lambda: F.nll_loss(z.log_softmax(min(1, z.ndim - 1)), target, **options),
        )

    def __call__(self, logits):
        tensors, answers = [logits], []
        for _ in range(self.choose.randint(2, 9)):
            z = self.choose.choice(tensors[-3:])
            kind = self.choose.choice("mmcqqvvv" if self.needs_values else "mmcqq")
            if kind == "q":
                answers.append(self.question(z))
            else:
                step = {"m": self.moved, "c": self.changed}.get(kind)
                tensors.append(step(z) if step else self.computed(z, tensors))
        return [*answers, *map(self.question, (tensors[-1], logits))]


def results(seed, linear, needs_values, dtype):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(3, 4, 16), (CLASSES, 16), (CLASSES,)]
    head = [(torch.randn(shape, generator=generator) / 2).to(DEVICE, dtype) for shape in shapes]
    trained = [x.requires_grad_() for x in head[: 1 if seed % 5 == 0 else 3]]
    answers = Program(seed, needs_values)(linear(*head))
    layouts = [(x.shape, x.dtype, x.requires_grad) for x in answers]
    values = torch.cat([x.flatten() for x in answers])
    upstream = torch.randn(values.shape, generator=generator).to(values)
    total = (values * upstream).sum() + sum(
        x.sum() for x in trained
    )  # so that none is all rounding
    return layouts, [values.detach(), *torch.autograd.grad(total, trained)]


def check(seeds, needs_values, dtype=torch.float64, bound=1e-9, **options):
    def linear(*head):
        return lazy_linear(*head, strict=not needs_values, **options)

    ran = 0
    for seed in seeds:
        try:
            layouts, expected = results(seed, F.linear, needs_values, dtype)
        except RuntimeError:  # autograd forbids some changes in place
            assert needs_values
            continue
        try:
            own_layouts, ours = results(seed, linear, needs_values, dtype)
        except flce.FusionError as error:
            if "given to an autograd Function" not in str(error):
                raise
            continue
        assert own_layouts == layouts, seed
        for place, pair in enumerate(zip(ours, expected, strict=True)):
            assert_near(*pair, bound, what=f"result {place} of seed {seed}")
        ran += 1
    assert ran > len(seeds) / 2


@pytest.mark.quick_cases(2)
@pytest.mark.filterwarnings("ignore:flce")
@pytest.mark.parametrize("needs_values", [False, True])
@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_random_programs(needs_values, first_seed):
    check(range(first_seed, first_seed + 100), needs_values)


@pytest.mark.slow
def test_random_programs_on_the_kernels():
    bound = 10 * GRADIENT_BOUND[torch.float32]  # against float32, after a chain of operations
    check(range(6), False, torch.float32, bound, backend="triton")
