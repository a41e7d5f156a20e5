"""Any size gets a quick plan within the cap, or a quick refusal that names its limit."""

import functools
import math
import random
import re

import pytest
import torch
from budgets import H100, explained_on, phases_of, program_of
from manual import ROOT

import flce
from flce.bench.measure import MIB
from flce.bench.workloads import MODELS
from flce.ops import limits
from flce.plan.linear import plan_linear
from flce.plan.planner import DEFAULT_CAP
from flce.problem import Device
from flce.runtime.launch import Dynamic, TmaDescriptor
from flce.runtime.passes import Run

A100 = H100._replace(architecture="sm_80", sms=108)
CPU = Device("cpu", has_triton=True)


@pytest.fixture
def explain_on(monkeypatch):
    def explain(device, *arguments, **options):
        monkeypatch.setattr("flce.problem.describe", lambda *_: device)
        return flce.explain(*arguments, **options)

    return explain


def expanded(*shape, dtype=torch.bfloat16, device="cpu"):
    """Return a tensor of any size that takes no memory."""
    tensor = torch.zeros((), dtype=dtype, device=device).expand(shape)
    return tensor.requires_grad_(dtype.is_floating_point)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta").requires_grad_(dtype.is_floating_point)


def arguments_of(function, make, tokens, hidden, vocab, targets=(), dtype=torch.bfloat16):
    input, head = make(*tokens, hidden, dtype=dtype), make(vocab, hidden, dtype=dtype)
    if function is flce.linear_jsd:
        return input, head, input.detach(), head.detach()
    arguments = (input, head, make(*tokens, *targets, dtype=torch.int64))
    return (*arguments, sum) if function is flce.linear_objective else arguments


HEADS = [flce.linear_cross_entropy, flce.linear_logprobs, flce.linear_objective, flce.linear_jsd]


def assert_refused(function, arguments, what, limit, **options):
    for call in (function, functools.partial(flce.explain, of=function)):
        with pytest.raises(ValueError, match=f"{what} must be at most {limit}, which is flce's"):
            call(*arguments, **options)


@pytest.mark.parametrize("function", HEADS)
@pytest.mark.parametrize(
    ("sizes", "options", "what", "limit"),
    [
        (((2 * 10**9,), 64, 1000), {"max_scratch": "least"}, "tokens", limits.MOST_TOKENS),
        (((4001, 4000), 64, 1000), {}, "tokens", limits.MOST_TOKENS),
        (((8,), 64, limits.MOST_CLASSES + 1), {}, "classes", limits.MOST_CLASSES),
        (((8,), limits.MOST_HIDDEN + 1, 10), {}, "hidden size", limits.MOST_HIDDEN),
        (((8,), 64, 1000), {"chunk_size": 10**9}, "chunk_size", limits.MOST_CHUNK_TOKENS),
    ],
)
def test_a_head_past_a_limit_is_refused(function, sizes, options, what, limit):
    assert_refused(function, arguments_of(function, expanded, *sizes), what, limit, **options)


@pytest.mark.parametrize("function", HEADS[1:3])
def test_too_many_targets_are_refused(function):
    for tokens, count, what, limit in [
        (2, 2**20 + 1, "targets a token", limits.MOST_TARGETS_A_TOKEN),
        (2**20, 2**10 + 1, "number of targets", limits.MOST_INDICES),
    ]:
        arguments = arguments_of(function, expanded, (tokens,), 8, 10, (count,))
        assert_refused(function, arguments, what, limit)


def test_too_many_logits_in_memory_are_refused():
    many = limits.MOST_INDICES + 1
    for what, (tokens, vocab) in {"tokens": (many, 2), "classes": (2, many)}.items():
        logits, target = expanded(tokens, vocab), expanded(tokens, dtype=torch.int64)
        assert_refused(flce.cross_entropy, (logits, target), what, limits.MOST_INDICES)
        assert_refused(flce.jsd, (logits, logits), what, limits.MOST_INDICES)


def check_shards_past_the_limit():
    sizes = [4, limits.MOST_CLASSES + 1, 4]
    function, own = flce.vocab_parallel_linear_logprobs, sizes[torch.distributed.get_rank()]
    arguments = arguments_of(function, expanded, (8,), 8, own)
    assert_refused(function, arguments, "in a shard", limits.MOST_CLASSES, shard_sizes=sizes)


def test_every_rank_refuses_a_shard_past_the_limit(ranks):
    ranks.run(check_shards_past_the_limit)


def test_a_traced_call_has_no_guard_and_is_refused_when_it_runs(monkeypatch):
    monkeypatch.setattr(limits, "MOST_TOKENS", 20)
    head, graphs = torch.randn(10, 8), []

    class Loss(torch.nn.Module):
        def forward(self, input, target):
            return flce.linear_cross_entropy(input, head, target)

    def batch(tokens):
        return torch.randn(tokens, 8), torch.randint(10, (tokens,))

    def backend(graph, _):
        graphs.append(graph)
        return graph

    any_number = [{0: torch.export.Dim("tokens")}] * 2  # a guard would violate its open range
    exported = torch.export.export(Loss(), batch(5), dynamic_shapes=any_number).module()
    for loss in (exported, torch.compile(Loss(), backend=backend, dynamic=True, fullgraph=True)):
        assert loss(*batch(5)).isfinite()
        assert loss(*batch(20)).isfinite()
        with pytest.raises(ValueError, match="tokens must be at most 20"):
            loss(*batch(21))
    assert len(graphs) == 1


def test_the_manual_states_the_limits():
    section = (ROOT / "docs/memory.md").read_text("utf-8").partition("## Limits")[2]
    stated = {int(x.replace(",", "")) for x in re.findall(r"\d[\d,]{3,}\d", section)}
    assert stated == {value for name, value in vars(limits).items() if name.startswith("MOST_")}


VARIANTS = {
    "fused": (H100, HEADS[0], {}),
    "cublas": (A100, HEADS[0], {}),
    "portable": (H100, HEADS[0], {"backend": "torch"}),
    "cpu": (CPU, HEADS[0], {}),
    "float16": (H100, HEADS[0], {"dtype": torch.float16}),
    "float32": (H100, HEADS[0], {"dtype": torch.float32}),
    "fp8": (H100, HEADS[0], {"grad_precision": "fp8"}),
    "recompute": (H100, HEADS[0], {"recompute": True}),
    "smoothed": (H100, HEADS[0], {"label_smoothing": 0.1}),
    "smoothed under a softcap": (H100, HEADS[0], {"label_smoothing": 0.1, "softcap": 30.0}),
    "scores": (H100, HEADS[1], {"entropy": True}),
    "K targets": (A100, HEADS[1], {"targets": (16,)}),
    "objective": (H100, HEADS[2], {}),
    "objective of long rows": (H100, HEADS[2], {"rows": 2}),
    "distillation": (H100, HEADS[3], {}),
}


def explainer(explain_on, variant, tokens, hidden, vocab):
    device, function, options = VARIANTS[variant]
    options = dict(options)
    shape = (rows, -(-tokens // rows)) if (rows := options.pop("rows", None)) else (tokens,)
    kinds = (options.pop("targets", ()), options.pop("dtype", torch.bfloat16))
    arguments = arguments_of(function, meta, shape, hidden, vocab, *kinds)
    return functools.partial(explain_on, device, *arguments, of=function, **options)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("hidden", [64, 1280])
def test_ten_million_classes_keep_to_the_cap(explain_on, variant, hidden):
    plan = explainer(explain_on, variant, 8192, hidden, 10**7)()
    assert plan.scratch_bytes <= DEFAULT_CAP + 8 * MIB


@pytest.mark.parametrize("model", MODELS)
def test_real_heads_never_meet_the_cap(explain_on, model):
    for variant in VARIANTS:
        plan = explainer(explain_on, variant, 32768, *MODELS[model])()
        assert plan.scratch_bytes < 0.75 * DEFAULT_CAP, variant
        assert plan.products == round(plan.products), variant


def test_uneven_shards_cut_the_same_capped_chunks():
    sizes, chunks = (10**7, 10**5), []
    for vocab in sizes:
        shard = explained_on(H100, 8192, 64, vocab).passes[0].problem
        plan = plan_linear(
            shard.with_options(
                shards=2, vocab=sum(sizes), largest_shard=10**7, smallest_shard=10**5
            )
        )
        assert plan.working_bytes <= DEFAULT_CAP + 8 * MIB
        chunks.append(plan.phases[0].phase.tokens)
    assert chunks[0] == chunks[1]


def any_size(draw, most):
    least = draw.choice([1, most**0.5, most])
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


WIDE = ("stride", "_size", "elements")  # kernels take arguments of these names in 64 bits


def assert_launchable(launches, run):
    for launch in launches:
        grid = launch.grid
        grid = grid.function(run, *grid.arguments) if isinstance(grid, Dynamic) else grid
        assert grid[0] < 2**31
        assert max(grid[1:]) < 2**16
        for name, value in zip(launch.kernel.arg_names, launch.arguments, strict=False):
            if isinstance(value, TmaDescriptor):  # its coordinates have 32 bits
                assert max(value.matrix.shape) < 2**31
            elif type(value) is int and not name.endswith(WIDE):
                assert value < 2**31, name


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_size_within_the_limits_has_a_plan(explain_on, variant):
    draw = random.Random(variant)
    for at in range(6):
        tokens, vocab = any_size(draw, limits.MOST_TOKENS), any_size(draw, limits.MOST_CLASSES)
        hidden = 8 * any_size(draw, limits.MOST_HIDDEN // 8)
        explain = explainer(explain_on, variant, tokens, hidden, vocab)
        default = explain()
        assert default.scratch_bytes <= DEFAULT_CAP + 1024 * tokens
        plans = [default]
        if variant != "fp8":  # which refuses all three
            chunk_size = any_size(draw, limits.MOST_CHUNK_TOKENS)
            options = [{"max_scratch": "least"}, {"chunk_size": "auto"}, {"chunk_size": chunk_size}]
            plans.append(explain(**options[at % 3]))
        for plan in plans:
            assert len(phases_of(plan)) < 200, "the search takes time for each"
            if plan.launches < 2000 and plan.peak_bytes < 2**39:  # or no GPU could hold it
                for step in (step for step in plan.passes if step.backend.is_tiled):
                    assert_launchable(program_of(step, tokens).launches, step.run_of(tokens))


def test_the_largest_sizes_fit_their_grids(explain_on):
    for tokens, vocab in ((limits.MOST_TOKENS, 256), (256, limits.MOST_CLASSES)):
        arguments = arguments_of(HEADS[0], meta, (tokens,), 8, vocab)
        options = {"label_smoothing": 0.1, "reduction": "none", "max_scratch": 2**40}
        plan = explain_on(H100, *arguments, linear_bias=meta(vocab), **options)
        assert plan.passes[0].schedule == "save"
        for step in plan.passes:
            assert_launchable(program_of(step, tokens).launches, step.run_of(tokens))


def test_the_largest_chunk_size_compiles_for_32_bits():
    (step,) = explained_on(H100, 512, chunk_size=limits.MOST_CHUNK_TOKENS).passes
    assert_launchable(program_of(step, 512).also_compile(), Run(limits.MOST_TOKENS, 0))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "fp8"])
def test_auto_never_takes_more_than_the_default(explain_on, variant):
    draw = random.Random(variant)
    for _ in range(5):
        hidden, vocab = draw.choice([*MODELS.values(), (64, 300), (4096, 1000)])
        explain = explainer(explain_on, variant, any_size(draw, 2**16), hidden, vocab)
        assert explain(chunk_size="auto").scratch_bytes <= explain().scratch_bytes


def test_auto_takes_about_the_inputs_memory():
    explain = functools.partial(explained_on, H100, 16384, 4096, 128256, chunk_size="auto")
    assert 64 * MIB < explain().scratch_bytes <= 129 * MIB
    assert explain(max_scratch=2**33).scratch_bytes <= 129 * MIB
    assert explain(max_scratch=48 * MIB).scratch_bytes <= 48 * MIB
