"""A whole training step of a patched model, beside the bare GEMMs of its head.

The model's body is small, so that the step's figures are mostly those of `patch` and the loss.
"""

import torch
import torch.nn.functional as F
from torch import nn

import flce
from flce.bench.accuracy import errors
from flce.bench.operations.linear_cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload

CUDA = torch.device("cuda")
SEQUENCES, WORKLOAD = 8, Workload(16384, 1024, 128256, ignored=0.1)


class Model(nn.Module):
    """It takes its loss as a causal model of transformers does, and ties its embeddings."""

    def __init__(self, weight):
        super().__init__()
        (vocab, hidden), like = weight.shape, {"device": weight.device, "dtype": weight.dtype}
        self.up = nn.Linear(hidden, 4 * hidden, bias=False, **like)
        self.down = nn.Linear(4 * hidden, hidden, bias=False, **like)
        self.head = nn.Linear(hidden, vocab, bias=False, device="meta")
        self.head.weight = nn.Parameter(weight.detach())

    def forward(self, ids, labels):
        embedded = F.embedding(ids, self.head.weight) * self.head.in_features**0.5
        logits = self.head(self.down(F.silu(self.up(embedded)))).float()
        shifted = F.pad(labels, (0, 1), value=-100)[:, 1:]
        return F.cross_entropy(logits.view(-1, logits.shape[-1]), shifted.reshape(-1))


def test_patched_model(gate):
    _, weight, labels = head_inputs = make_inputs(WORKLOAD, CUDA)
    model, unpatched = flce.patch(Model(weight), head="head", strict=True), Model(weight)
    labels = labels.view(SEQUENCES, -1)
    labels[:, 0] = -100  # nothing predicts them, so the reference must not count them
    ids = torch.randint_like(labels, len(weight))
    parameters = dict(model.named_parameters())
    # The update does all its work, but the weights stay as they are, however many steps run.
    optimizer = torch.optim.SGD(parameters.values(), lr=0.0, foreach=False)

    def step():
        model(ids, labels=labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def loss(ids, labels, *_):
        return model(ids, labels=labels)

    def plain(ids, labels, *weights):
        named = dict(zip(parameters, weights, strict=True))
        return torch.func.functional_call(unpatched, named, (ids, labels))

    inputs = (ids, labels, *parameters.values())
    gate(step, floor(head_inputs, "full"), errors=lambda: errors(loss, plain, inputs))
