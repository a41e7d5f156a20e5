"""A patched model's output keeps its type and its contents."""

import collections
import dataclasses
import pickle
import types
from typing import Any, NamedTuple

import pytest
import torch
from accelerate.utils import convert_to_fp32
from harness import assert_near
from patched import cross_entropy, with_its_own_forward
from tiny_models import make_inputs
from transformers.modeling_outputs import CausalLMOutput

import flce


class Named(NamedTuple):
    loss: Any
    logits: Any
    extra: Any

    def doubled(self):
        return 2 * self.loss


class Tagged(tuple):
    def __new__(cls, loss, logits, extra):
        self = super().__new__(cls, (loss, logits))
        self.extra = extra
        return self


class Record(dict):
    def __init__(self, loss, logits, extra):
        super().__init__(loss=loss, logits=logits)
        self.extra = extra


@dataclasses.dataclass
class Fields:
    loss: Any
    logits: Any
    extra: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    loss: Any
    logits: Any
    extra: Any


class Plain:
    def __init__(self, loss, logits, extra):
        self.loss, self.logits, self.extra, self.itself = loss, logits, extra, self


def with_a_key(loss, logits, extra):
    output = CausalLMOutput(loss, logits)
    output["extra"] = extra
    return output


def with_an_attribute(loss, logits, extra):
    output = CausalLMOutput(loss, logits)
    output.extra = extra
    return output


def named(kind):
    return lambda *values: kind(dict(zip(Named._fields, values, strict=True)))


OUTPUTS = {
    "tuple": lambda *values: values,
    "list": lambda *values: list(values),
    "named tuple": Named,
    "tuple with an attribute": Tagged,
    "dict": named(dict),
    "default dict": named(lambda values: collections.defaultdict(list, values)),
    "user dict": named(collections.UserDict),
    "read-only dict": named(types.MappingProxyType),
    "dict with an attribute": Record,
    "dataclass": Fields,
    "frozen dataclass": Frozen,
    "namespace": named(lambda values: types.SimpleNamespace(**values)),
    "object": Plain,
    "own key": with_a_key,
    "own attribute": with_an_attribute,
}
each_output = pytest.mark.parametrize("kind", OUTPUTS)


def read(output, name):
    if hasattr(output, name):
        return getattr(output, name)
    places = {"loss": 0, "logits": 1, "extra": 2, "token_accuracy": -2, "predicted_tokens": -1}
    return output[places[name] if isinstance(output, tuple | list) else name]


def returning(make):
    def forward(model, hidden, labels):
        logits = model.lm_head(hidden)
        loss = cross_entropy(logits, labels)
        return make(loss, logits, {"mean": hidden.mean(), "deep": [make(loss, 2 * logits, "text")]})

    return with_its_own_forward(forward)


@each_output
@pytest.mark.parametrize("training", [True, False])
def test_the_type_and_contents_stay(kind, training):
    model, inputs = returning(OUTPUTS[kind]).train(training), make_inputs()
    stock = model(**inputs)
    output = flce.patch(model, z_loss=1e-12)(**inputs)  # evaluation is fused only with an option
    assert read(output, "extra")["mean"] == read(stock, "extra")["mean"]
    (inner,), (stock_inner,) = (read(each, "extra")["deep"] for each in (output, stock))
    assert read(inner, "extra") == "text"
    for ours, theirs in ((output, stock), (inner, stock_inner)):
        assert type(ours) is type(theirs)
        assert_near(read(ours, "loss").detach(), read(theirs, "loss").detach(), 1e-5)
        if training:
            assert read(ours, "logits") is None
        else:
            assert type(read(ours, "logits")) is torch.Tensor
            assert_near(read(ours, "logits").detach(), read(theirs, "logits").detach(), 1e-6)


@each_output
def test_the_statistics_find_a_place(kind):
    model, inputs = returning(OUTPUTS[kind]), make_inputs()
    with torch.no_grad():
        stock, output = model(**inputs), flce.patch(model, return_stats=True)(**inputs)
    best = read(stock, "logits").argmax(-1).where(inputs["labels"] != -100, -1).flatten()
    copies = [] if kind in ("read-only dict", "tuple with an attribute") else [pickle.dumps(output)]
    for each in (output, *map(pickle.loads, copies)):
        assert isinstance(each, type(stock))
        assert torch.equal(read(each, "predicted_tokens"), best)
        assert read(each, "token_accuracy").shape == ()
        assert read(each, "extra")["mean"] == read(stock, "extra")["mean"]
        assert read(each, "logits") is None


@pytest.mark.parametrize("kind", ["named tuple", "own key"])
def test_the_statistics_come_last_and_survive_accelerate(kind):
    output = flce.patch(returning(OUTPUTS[kind]), return_stats=True)(**make_inputs())
    output = convert_to_fp32(output)
    assert output[-1] is output.predicted_tokens
    assert kind == "own key" or output.doubled() == 2 * output.loss


def test_an_output_of_transformers_has_no_key_for_the_logits():
    assert list(flce.patch(returning(with_a_key))(**make_inputs())) == ["loss", "extra"]


def test_a_bare_loss_has_no_place_for_statistics():
    model = returning(lambda loss, *_: loss)
    assert flce.patch(model)(**make_inputs()).requires_grad
    with pytest.raises(flce.FusionError, match="return_stats=True finds no place in a Tensor"):
        flce.patch(model, return_stats=True)(**make_inputs())
