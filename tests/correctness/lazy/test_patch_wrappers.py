"""Wrappers, crossed with heads and precisions, on real processes: patched against unpatched."""

import functools
import importlib.util
import itertools
import types
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_near
from patched import HEADS
from ranks import Ranks
from tiny_models import make_inputs

import flce

WORLD = 4  # FSDP2 reshards only to a proper divisor


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"), WORLD)
    yield ranks
    ranks.stop()


def head_unit(model):
    """Return the modules that must share a unit with the head."""
    head = model.get_output_embeddings()
    tied = model.config.tie_word_embeddings
    return [model.get_input_embeddings(), head] if tied else [head]


def autocast(low):
    return torch.autocast("cpu", torch.bfloat16, enabled=low)


def in_pieces(logits, target):
    pairs = zip(logits.flatten(0, 1).split(5), target.flatten().split(5), strict=True)
    return sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs)


def from_log_probabilities(logits, target):
    logprobs = logits.float().log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])[..., 0]
    return -(logprobs * (target >= 0)).sum() + 0 * logits.argmax(-1).sum()


LOSSES = {
    "inside": None,
    "outside": lambda logits, target: F.cross_entropy(logits.mT, target, reduction="sum"),
    "pieces": in_pieces,
    "gather": from_log_probabilities,
    "values": lambda logits, target: in_pieces(logits[:, :].clamp_(-3, 3), target),
}
_loss = None  # on a rank, the one that the running test takes


def with_its_loss(run, inputs):
    if _loss is None:
        return run(**inputs)
    target, _ = inputs.pop("labels"), inputs.pop("num_items_in_batch", None)
    output = run(**inputs)
    return types.SimpleNamespace(loss=_loss(output.logits, target) / 7, logits=output.logits)


def two_steps(run, model, backward=torch.Tensor.backward, clear=True):
    """Wrappers learn their order in the first step. The ranks count different tokens, or none."""
    for seed in range(2):
        if clear:
            model.zero_grad()
        inputs = make_inputs(10 * seed + dist.get_rank())
        inputs["labels"][:, 1 + 3 * dist.get_rank() :] = -100
        if "bart" in model.config.model_type:
            inputs["labels"][:, 0] = 5  # it takes no num_items_in_batch, and a mean of none is NaN
        else:
            inputs["num_items_in_batch"] = 7
        torch.manual_seed(seed)
        output = with_its_loss(run, inputs)
        backward(output.loss)
    return output


def gradients_of(model, whole=lambda gradient: gradient):
    return [whole(each.grad) for each in model.parameters() if each.grad is not None]


def ddp(model, low, **options):
    wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
    return two_steps(autocast(low)(wrapped), model), gradients_of(model)


def fsdp1(model, low, unit, strategy="FULL_SHARD", flat=False):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

    units = head_unit(model) if unit else []
    if unit == "leaves":  # as PEFT's own policy wraps them
        units += [each for each in units[-1].modules() if isinstance(each, torch.nn.Linear)]
    units = [] if model.config.tie_word_embeddings else units
    wrapped = FullyShardedDataParallel(
        model, device_id=torch.device("cpu"),
        auto_wrap_policy=lambda module, recurse, **_: recurse or module in units,
        mixed_precision=MixedPrecision(torch.bfloat16, torch.float32) if low else None,
        sharding_strategy=ShardingStrategy[strategy],
        use_orig_params=not (flat and all(each.requires_grad for each in model.parameters())),
    )  # fmt: skip
    # PEFT casts to the dtype of a leaf that is not gathered yet, so it needs autocast there.
    output = two_steps(autocast(low and unit == "leaves")(wrapped), wrapped)
    own = torch.cat([torch.zeros(0), *map(torch.flatten, gradients_of(wrapped))])
    parts = [None] * WORLD
    dist.all_gather_object(parts, own)
    return output, [torch.cat(parts)]


def fsdp2(model, low, unit, mesh=(WORLD,), divide_by=None, accumulate=False, **options):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    units = [head_unit(model)] if unit else []
    # The rest of the model could not take a wide output of the embeddings or the norm.
    output_dtype = torch.float32 if unit == "own" and len(units[0]) == 1 else None
    policy = MixedPrecisionPolicy(torch.bfloat16 if low else None, torch.float32, output_dtype)
    if unit == "with the norm":
        norms = [each for each in model.modules() if "Norm" in type(each).__name__]
        units[0].insert(-1, norms[-1])
    for modules in (*units, [model]):
        fully_shard(modules, mesh=_mesh(mesh), mp_policy=policy, **options)
        if divide_by is not None:
            modules[0].set_force_sum_reduction_for_comms(True)  # gloo has no premultiplied sum
            modules[0].set_gradient_divide_factor(divide_by)
    if accumulate:
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(False)
        model(**make_inputs(dist.get_rank())).loss.backward()
        model.set_requires_gradient_sync(True)
    return two_steps(model, model, clear=not accumulate), gradients_of(
        model, lambda gradient: gradient.full_tensor()
    )


@functools.cache
def _mesh(shape):
    names = ("replicate", "shard")[-len(shape) :]
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


def zero3(model, low, persistent=0):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo; it would compile this
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": persistent},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": low},
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, gradients = torch.optim.SGD(trained, lr=0), []
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    assert torch.nn.functional.linear is not torch._C._nn.linear, "ZeRO-3 has one of its own"

    def backward(loss):
        engine.backward(loss)
        gradients[:] = [deepspeed.utils.safe_get_full_grad(each).clone() for each in trained]
        engine.step()

    return two_steps(engine, model, backward), gradients


WRAPPERS = {
    "ddp": functools.partial(ddp, find_unused_parameters=True),
    "ddp plain": ddp,
    "ddp static": functools.partial(ddp, static_graph=True, gradient_as_bucket_view=True),
    "fsdp1 root": functools.partial(fsdp1, unit=None),
    "fsdp1 own": functools.partial(fsdp1, unit="own", flat=True),
    "fsdp1 leaves": functools.partial(fsdp1, unit="leaves"),
    "fsdp1 zero-2": functools.partial(fsdp1, unit="own", strategy="SHARD_GRAD_OP"),
    "fsdp2 root": functools.partial(fsdp2, unit=None, reshard_after_forward=True),
    "fsdp2 own": functools.partial(fsdp2, unit="own"),
    "fsdp2 with the norm": functools.partial(fsdp2, unit="with the norm"),
    "fsdp2 summing": functools.partial(fsdp2, unit="own", divide_by=1.0),
    "fsdp2 to two ranks": functools.partial(fsdp2, unit="own", reshard_after_forward=2),
    "fsdp2 hybrid": functools.partial(fsdp2, unit="own", mesh=(2, 2)),
    "fsdp2 accumulating": functools.partial(fsdp2, unit="own", accumulate=True),
    "zero-3": zero3,
    "zero-3 persistent": functools.partial(zero3, persistent=10**5),
}


def run(wrapper, head, low, **patched):
    torch.manual_seed(0)
    model = HEADS[head]()
    output, gradients = WRAPPERS[wrapper](flce.patch(model, **patched) if patched else model, low)
    assert (type(output.logits) is not torch.Tensor) == bool(patched)
    assert (output.logits is None) == bool(patched and _loss is None)
    return output.loss.detach().float(), gradients


def check(wrapper, head, low, recompute, loss="inside"):
    global _loss
    _loss = LOSSES[loss]
    warnings.simplefilter("ignore")
    exact = run(wrapper, head, False)
    stock = run(wrapper, head, low) if low else exact
    ours = run(wrapper, head, low, recompute=recompute, return_stats=True, strict=loss != "values")
    torch.testing.assert_close(ours[0], stock[0], rtol=1e-2 if low else 1e-5, atol=1e-6)
    for actual, theirs, expected in zip(ours[1], stock[1], exact[1], strict=True):
        assert actual.dtype == theirs.dtype
        # Against each tensor's own size, unless it is zero but for rounding, as a key's bias is.
        if expected.norm() > 1e-5:
            assert_near(actual, expected, 1e-2 if low else 1e-4, theirs)


def marks_of(wrapper, usual):
    marks = [] if usual else [pytest.mark.exhaustive]
    if "zero-3" in wrapper and not importlib.util.find_spec("deepspeed"):
        marks.append(pytest.mark.skip(reason="needs deepspeed"))
    return marks


def crossed():
    """Each wrapper meets a third of the heads, and each head a third of the wrappers."""
    for (i, wrapper), (j, head), low in itertools.product(
        enumerate(WRAPPERS), enumerate(HEADS), [False, True]
    ):
        usual = (head == "plain" and not low) or (i + j) % 6 == 3 * low
        marks = marks_of(wrapper, usual)
        name = f"{wrapper}-{head}-{'bfloat16' if low else 'float32'}"
        yield pytest.param(wrapper, head, low, (i + j) % 4 == 1, marks=marks, id=name)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(("wrapper", "head", "low", "recompute"), list(crossed()))
def test_the_unpatched_models_loss_and_gradients(four_ranks, wrapper, head, low, recompute):
    four_ranks.run(check, wrapper, head, low, recompute)


def crossed_with_losses():
    """Each wrapper meets each loss, with the heads and precisions in turn."""
    heads = itertools.cycle(["plain", "tied", "biased", "frozen", "lora"])
    for (i, wrapper), (j, loss) in itertools.product(enumerate(WRAPPERS), enumerate(LOSSES)):
        if loss != "inside":
            head, low, marks = next(heads), (i + j) % 3 == 0, marks_of(wrapper, (i + j) % 4 == 1)
            yield pytest.param(wrapper, head, low, loss, marks=marks)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(("wrapper", "head", "low", "loss"), list(crossed_with_losses()))
def test_a_loss_taken_outside_the_wrapper(four_ranks, wrapper, head, low, loss):
    four_ranks.run(check, wrapper, head, low, False, loss)


class LazyHead(torch.nn.Linear):
    def forward(self, hidden):
        return flce.lazy_logits(hidden, self.weight, self.bias, strict=True)


def check_lazy_logits(wrapper):
    global _loss
    _loss, results = LOSSES["pieces"], []
    for kind in (LazyHead, torch.nn.Linear):
        torch.manual_seed(0)
        model = HEADS["biased"]()
        model.lm_head.__class__ = kind
        results.append(torch.cat([x.flatten() for x in WRAPPERS[wrapper](model, False)[1]]))
    assert_near(*results, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper",
    [pytest.param(x, marks=marks_of(x, True)) for x in ("fsdp1 own", "fsdp2 root", "zero-3")],
)
def test_lazy_logits_of_a_weight_that_the_wrapper_frees(four_ranks, wrapper):
    four_ranks.run(check_lazy_logits, wrapper)
