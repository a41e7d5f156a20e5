"""Inputs on which sampled gradients can be compared with exact ones."""

import dataclasses

import torch
from harness import DEVICE, make_batch, relative_errors

KEEPS_ALL = {"grad_precision": "sampled", "grad_samples": 512}
FEW_SAMPLES = {"grad_precision": "sampled", "grad_samples": 16}


def batch_of_large_terms(dtype, tokens=12, hidden=48, vocab=600, classes=12, **sizes):
    """A bias masks all but a few classes, so alike that `KEEPS_ALL` keeps every one exactly."""
    batch = make_batch(dtype, tokens, hidden, vocab, **sizes)
    allowed = torch.randperm(vocab, device=DEVICE)[:classes]
    allowed[0] = vocab - 1
    bias = torch.full((vocab,), -torch.inf, device=DEVICE)
    bias[allowed] = torch.rand(classes, device=DEVICE) / 4
    target = allowed[batch.target % classes].where(batch.target >= 0, batch.target)
    return dataclasses.replace(batch, head=batch.head / 8, target=target, bias=bias.to(dtype))


def with_ids_among_unmasked(batch, count):
    """Return the batch with K targets that repeat, some of them ignored."""
    allowed = batch.bias.isfinite().nonzero()[:, 0]
    ids = allowed[torch.randint(len(allowed), (*batch.target.shape, count), device=DEVICE)]
    ignored = (torch.rand(ids.shape, device=DEVICE) < 0.2) | (batch.target[..., None] < 0)
    return dataclasses.replace(batch, target=ids.masked_fill(ignored, -100))


def copies_of(batch, copies):
    """Each copy of a token gets its own draw, so one call averages many."""
    return dataclasses.replace(
        batch, input=repeated(batch.input, copies), target=repeated(batch.target, copies)
    )


def repeated(tensor, copies):
    return tensor.repeat(copies, *[1] * (tensor.ndim - 1))


def many_copies(route):
    if DEVICE == "cuda":
        return 4096
    return 1024 if route.name == "torch" else 64


def errors_of_the_mean(ours, exact, copies):
    """Take the gradients of a batch of copies. The head's are sums over them already."""
    ours, exact = ([x[0].double().view(copies, -1).mean(0), *x[1:]] for x in (ours, exact))
    return torch.tensor([relative_errors(*pair)[0] for pair in zip(ours, exact, strict=True)])


def assert_square_root_law(of_one, of_many, copies):
    """A bias would stop the error from falling with the square root of the draws."""
    assert (of_one > 0.02).all(), "nothing was sampled"
    ratios = of_one / of_many / copies**0.5
    assert ((ratios > 0.7) & (ratios < 1.4)).all(), (of_one, of_many)
