"""`FusedLoss` against `ChunkedLossWrapper`: the loss and every gradient, over two steps."""

import importlib.util
from unittest import mock

import pytest
import torch
from budgets import H100, explained_on, meta_call
from gemms import counted_gemms
from harness import DEVICE, assert_near
from manual import run_examples
from ranks import own_ranks

import flce

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("torchtitan") is None, reason="needs torchtitan"),
    pytest.mark.skipif(DEVICE == "cuda", reason="its engine is set up for the CPU here"),
    pytest.mark.slow,
]
pair, four = own_ranks(2), own_ranks(4)


def stock_and_fused(inner=None, **options):
    import torchtitan_jobs
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss

    from flce.integrations.torchtitan import FusedLoss

    inner = inner or CrossEntropyLoss.Config(global_vocab_size=torchtitan_jobs.VOCAB)
    return ChunkedLossWrapper.Config(loss_fn=inner), FusedLoss.Config(loss_fn=inner, **options)


def assert_same(found, expected, bound=1e-5, eager=None):
    assert found.keys() == expected.keys()
    for name, value in found.items():
        assert_near(value, expected[name], bound, eager and eager[name], name)


def check_job(job):
    from torchtitan_jobs import MICROBATCHES, make_engine, train

    stock, fused = stock_and_fused(options={"chunk_size": 8})
    if "ZeroBubble" in job.get("pipeline_parallel_schedule", ""):
        stock = stock.loss_fn  # there the wrapper loses the final norm's gradient
    expected = train(make_engine(stock, **job))
    engine = make_engine(fused, **job)
    assert_same(train(engine), expected)
    with counted_gemms() as count:  # a pipeline's first step runs the loss once more, for shapes
        train(engine, steps=1)
    assert count.products == 3 * MICROBATCHES * engine.pp_has_last_stage


def pipeline(schedule):
    return {
        "pipeline_parallel_degree": 2,
        "num_pp_microbatches": 4,
        "pipeline_parallel_schedule": schedule,
    }


TP = {"tensor_parallel_degree": 2}
JOBS = {
    "fsdp": {},
    "fsdp, tied": {"tied": True},
    "fsdp, always reshard": {"fsdp_reshard_after_forward": "always"},
    "fsdp, deferred reduction": {"fsdp_defer_gradient_reduction": True},
    "fsdp, type checks": {"typechecking": True},
    "tp": TP | {"enable_sequence_parallel": False},
    "tp, sp": TP,
    "tp, sp, type checks": TP | {"typechecking": True},
    **{x: pipeline(x) for x in ("1F1B", "GPipe", "Interleaved1F1B")},
    **{x: pipeline(x) for x in ("InterleavedZeroBubble", "ZBVZeroBubble")},
}


@pytest.mark.parametrize("job", JOBS)
def test_in_the_training_engine(pair, job):
    pair.run(check_job, JOBS[job])


def test_two_kinds_of_parallelism_at_once(four):
    for job in (TP, pipeline("1F1B"), TP | pipeline("1F1B")):
        four.run(check_job, job)


def check_mixed_precision():
    from torchtitan_jobs import make_engine, train

    stock, fused = stock_and_fused()
    runs = ((stock, "float32"), (stock, "bfloat16"), (fused, "bfloat16"))
    expected, eager, found = (train(make_engine(loss, dtype=dtype), 1) for loss, dtype in runs)
    assert_same(found, expected, 1e-2, eager)


def test_mixed_precision(pair):
    pair.run(check_mixed_precision)


def check_heads():
    import torchtitan_jobs  # noqa: F401
    from torchtitan.models.common.linear.hi_mid_lo_linear import HiMidLoLinear
    from torchtitan.models.muse_glimmer.model import SoftCappedLinear
    from torchtitan.models.muse_spark.model import MuseSparkLMHead

    capped = {"output_multiplier": 3.0, "output_soft_cap_temp": 2.0}
    for head, values in (
        (HiMidLoLinear, {}),
        (SoftCappedLinear, capped),
        (MuseSparkLMHead, capped),
    ):
        check_job(TP | {"head": (head.Config, values)})


def test_torchtitans_other_heads(pair):
    pair.run(check_heads)


def loss_alone(config, head, hidden, labels, counts):
    loss_fn = config.build()
    loss_fn.set_lm_head(head)
    leaves = [x for x in (*hidden, *head.parameters()) if x.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    loss, _ = loss_fn(hidden, labels, counts)
    if torch.is_grad_enabled():
        loss.backward()
    return dict(enumerate([loss.detach(), *(x.grad for x in leaves if x.grad is not None)]))


def check_multi_token_prediction():
    import torchtitan_jobs  # noqa: F401
    from torchtitan.models.deepseek_v3.mtp import MTPLoss

    configs, head = stock_and_fused(MTPLoss.Config(mtp_scale=0.4)), torch.nn.Linear(8, 30)
    labels, counts = tuple(torch.randint(30, (3, 16))), torch.tensor([50, 40, 30])
    for trains_decoder, grad_mode in ((True, True), (False, True), (False, False)):
        hidden = tuple(torch.randn(16, 8, requires_grad=trains_decoder) for _ in labels)
        with torch.set_grad_enabled(grad_mode):
            expected, found = (loss_alone(x, head, hidden, labels, counts) for x in configs)
        assert len(found) == 1 + 3 * trains_decoder + 2 * grad_mode
        assert_same(found, expected)


def test_multi_token_prediction_a_frozen_decoder_and_validation(pair):
    pair.run(check_multi_token_prediction)


def check_the_default_budget():
    import torchtitan_jobs  # noqa: F401

    from flce.integrations.torchtitan import default_scratch

    for sizes in [(8192, 2048, 128256), (16384, 4096, 128256), (32768, 1024, 151936)]:
        hidden, head, _ = meta_call(*sizes)
        plan = explained_on(H100, *sizes, max_scratch=default_scratch(hidden, head))
        logits_of_a_chunk = 2 * sizes[0] * sizes[2] // 8
        assert plan.products == 3
        assert plan.peak_bytes - head.nbytes < 2 * logits_of_a_chunk


def check_budgets_of_calls():
    import torchtitan_jobs  # noqa: F401

    def budgets(tokens, hidden, classes, **options):
        head, labels = torch.nn.Linear(hidden, classes), torch.randint(classes, (tokens,))
        call = head, torch.randn(tokens, hidden, requires_grad=True), labels
        losses = [config.build() for config in stock_and_fused(options=options)]
        with mock.patch.object(flce, "linear_cross_entropy", wraps=loss_of) as spy:
            expected, *found = (step(loss_fn, *call) for loss_fn in (*losses, losses[1]))
        for each in found:
            assert_same(each, expected)
        return [each.kwargs.get("max_scratch") for each in spy.call_args_list]

    def step(loss_fn, head, hidden, labels):
        loss_fn.set_lm_head(head)
        hidden.grad = head.weight.grad = None
        (loss := loss_fn(hidden, labels, torch.tensor(7))[0]).backward()
        return {"loss": loss.detach(), "dX": hidden.grad, "dW": head.weight.grad}

    loss_of = flce.linear_cross_entropy
    assert budgets(512, 8, 1024) == [3 * 2**17] * 2
    assert budgets(8, 2, 16) == [64, "least", "least"]  # nothing fits
    assert budgets(64, 32, 16) == ["least"] * 2  # dX alone is larger than two chunks
    assert budgets(8, 2, 16, max_scratch=2**30) == [2**30] * 2
    assert budgets(8, 2, 16, max_scratch=None) == budgets(8, 2, 16, chunk_size=4) == [None] * 2


def test_it_peaks_below_the_wrapper_unless_told_otherwise(pair):
    pair.run(check_the_default_budget)
    pair.run(check_budgets_of_calls)


def check_refusals():
    import torchtitan_jobs  # noqa: F401
    from torchtitan.components.loss import ChunkedLossWrapper, MSELoss
    from torchtitan.models.common.linear import Linear

    class Quantized(Linear):
        def _linear(self, input, weight, bias):
            return super()._linear(input, weight.round(), bias)

    for error, message, settings in [
        (ValueError, "num_chunks must be 1", {"num_chunks": 8}),
        (TypeError, "got chunks", {"options": {"chunks": 2}}),
        (flce.FusionError, "must be CrossEntropyLoss", {"inner": MSELoss.Config()}),
    ]:
        with pytest.raises(error, match=message):
            stock_and_fused(**settings)[1].build()
    fused = stock_and_fused()[1]
    with pytest.raises(flce.FusionError, match=r"runs .*Quantized\._linear"):
        fused.build().set_lm_head(Quantized(Linear.Config(in_features=2, out_features=2)))
    with (
        mock.patch.object(ChunkedLossWrapper, "__call__", lambda self, pred, labels, tokens: pred),
        pytest.raises(ImportError, match=r"knows torchtitan 0\.4"),
    ):
        fused.build()


def test_what_cannot_be_fused_is_refused(pair):
    pair.run(check_refusals)


def check_the_manual():
    config = mock.Mock(loss=stock_and_fused()[0])
    run_examples("docs/integrations.md", "torchtitan", config=config)
    assert config.loss == stock_and_fused()[1]


def test_the_manuals_line(pair):
    pair.run(check_the_manual)
