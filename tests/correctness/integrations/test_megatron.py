"""A patched model against the stock one: every loss and `main_grad`, over several steps."""

import copy
import importlib.util
import warnings
from unittest import mock

import pytest
import torch
from gemms import counted_gemms
from harness import DEVICE, assert_near
from manual import run_examples
from megatron_models import make_inputs, make_model, masked_mean, parallel_state, train
from ranks import own_ranks

import flce

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("megatron") is None, reason="needs megatron-core, and so Python 3.12"
)
on_the_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="needs more than gloo does on a GPU")
alone, pair = own_ranks(1), own_ranks(2)


def patch(model, **options):
    from flce.integrations.megatron import patch_megatron

    return patch_megatron(model, **options)


def assert_trains_alike(settings, options=None, change=lambda model: model, **of_training):
    """Return the head's GEMMs for each microbatch."""
    expected = train(change(make_model(**settings)), **of_training)
    with counted_gemms() as count:
        found = train(patch(change(make_model(**settings)), **options or {}), **of_training)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        assert_near(value, expected[name], 2e-5, what=name)
    return count.products / 6


def check_layout(layout, settings, of_ddp):
    with parallel_state(**layout) as state, warnings.catch_warnings():
        warnings.filterwarnings("error", "flce")
        gemms = assert_trains_alike(settings, {"chunk_size": 8}, **of_ddp)
        assert gemms == 3 * state.is_pipeline_last_stage()


FUSION, MTP = {"gradient_accumulation_fusion": True}, {"mtp_num_layers": 1}
TIED, SP = {"tied": True}, {"sequence_parallel": True}
MODELS = {
    "plain": {},
    "tied": TIED,
    "fusion": FUSION,
    "tied, fusion": TIED | FUSION,
    "logit scale": {"use_mup": True, "mup_base_hidden_size": 32, "mup_output_mult": 0.3},
    "mtp, fusion": MTP | FUSION,
    "mtp, tied, fusion": MTP | TIED | FUSION,
    "hybrid": {"hybrid": True},
}


@pytest.mark.parametrize("model", MODELS)
def test_on_one_rank(alone, model):
    alone.run(check_layout, {}, MODELS[model], {})


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_tensor_parallelism(pair, model, sequence_parallel):
    pair.run(check_layout, {"tp": 2}, MODELS[model] | (SP if sequence_parallel else {}), {})


@on_the_cpu
@pytest.mark.parametrize("model", ["plain", "tied, fusion", "mtp, fusion", "mtp, tied, fusion"])
def test_the_last_pipeline_stage(pair, model):
    pair.run(check_layout, {"pp": 2}, MODELS[model], {})


def test_context_parallelism(pair):
    pair.run(check_layout, {"cp": 2}, {}, {})


@pytest.mark.parametrize("model", ["plain", "tied, fusion"])
def test_data_parallelism(pair, model):
    pair.run(check_layout, {}, MODELS[model], {"overlap_grad_reduce": True})


@on_the_cpu
def test_the_head_waits_for_the_distributed_optimizers_gather(pair):
    names = ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
    pair.run(check_layout, {}, {}, {"bucket_size": 1000, **dict.fromkeys(names, True)})


FOUR = {"chunk_size": 8}  # a single chunk might keep its exponentials, and save a GEMM


def squared(losses, mask):
    return masked_mean(losses.square(), mask)


def frozen_head(model):
    model.output_layer.requires_grad_(False)
    return model


def as_if_captured(model):
    model.config.cuda_graph_impl = "full_iteration"
    return model


def check_other_losses(layout, settings):
    with parallel_state(**layout):
        with pytest.warns(UserWarning, match="made twice"):
            assert assert_trains_alike(settings, loss_of=squared) == 6
        assert assert_trains_alike(settings, FOUR, loss_of=squared, passes_mask=False) == 4
        assert assert_trains_alike(settings, change=frozen_head, loss_of=squared) == 2
        assert assert_trains_alike(settings, FOUR, as_if_captured) == 4


@pytest.mark.parametrize(("layout", "settings"), [({}, {}), ({"tp": 2}, {}), ({"tp": 2}, SP)])
def test_any_other_use_of_the_losses(pair, layout, settings):
    pair.run(check_other_losses, layout, settings)


def check_bfloat16(layout, settings):
    """The stock model in float32 is the oracle, on the same rounded weights."""
    with parallel_state(**layout):
        stock, patched = (make_model(dtype=torch.bfloat16, **settings) for _ in range(2))
        wide = make_model(**settings)
        wide.load_state_dict(stock.state_dict())
        expected, eager, found = (train(x, steps=1) for x in (wide, stock, patch(patched)))
        for name, value in found.items():
            assert_near(value, expected[name], 3e-2, eager[name], name)


@pytest.mark.parametrize("settings", [{}, TIED | FUSION], ids=["plain", "tied, fusion"])
def test_bfloat16(alone, pair, settings):
    alone.run(check_bfloat16, {}, settings)
    pair.run(check_bfloat16, {"tp": 2}, settings)
    pair.run(check_bfloat16, {"tp": 2}, settings | SP)


def check_calls():
    with parallel_state():
        stock, model, inputs = make_model(), make_model(), make_inputs(0)
        run_examples("docs/integrations.md", "patch_megatron", model=model)
        chunks = [torch.nn.Sequential(model)]
        assert patch(patch(chunks, chunk_size=1), chunk_size=16) is chunks
        labels, mask = inputs.pop("labels"), inputs.pop("loss_mask")
        with counted_gemms() as count:
            assert model(**inputs).equal(stock(**inputs))
            assert model(**inputs, labels=labels, output_processor=lambda **_: "own") == "own"
        assert count.products == 0

        expected = stock(**inputs, labels=labels).detach()
        with (
            torch.no_grad(),
            mock.patch.object(flce, "linear_logprobs", wraps=flce.linear_logprobs) as spy,
        ):
            assert_near(model(*inputs.values(), None, labels), expected, 1e-5)
            losses = model.forward(**inputs, labels=labels, loss_mask=mask.bool())
        assert [call.kwargs["chunk_size"] for call in spy.call_args_list] == [16, 16]
        assert_near(losses, expected * (mask != 0), 1e-5)
        assert losses.is_contiguous()
        assert not losses[mask == 0].any()

        groups = [x for module in model.modules() for x in vars(module).values()]
        shared = {id(x): x for x in groups if "ProcessGroup" in type(x).__name__}
        twin = copy.deepcopy(model, shared)
        model.output_layer.weight.data.zero_()
        assert_near(twin(**inputs, labels=labels), expected, 1e-5)


def test_only_calls_with_labels_change(alone):
    alone.run(check_calls)


def check_schedule_plan():
    from megatron.core.models.common.model_chunk_schedule_plan import (
        TransformerModelChunkSchedulePlan,
    )

    def gradients(model):
        # Its layers' nodes need experts and CUDA streams, so run only the nodes around them.
        with (
            mock.patch.object(torch.cuda, "Event"),
            mock.patch.object(TransformerModelChunkSchedulePlan, "_build_layer_schedule_plan"),
        ):
            plan = model.build_schedule_plan(**inputs)
        hidden = plan.pre_process.forward_impl()
        loss = masked_mean(plan.post_process.forward_impl(hidden), inputs["loss_mask"])
        return loss.detach(), *torch.autograd.grad(loss, [hidden, model.output_layer.weight])

    with parallel_state():
        inputs = make_inputs(0)
        with counted_gemms() as count:
            found = gradients(patch(make_model()))
        assert count.products == 3
        for value, expected in zip(found, gradients(make_model()), strict=True):
            assert_near(value, expected, 1e-5)


def test_a_schedule_plan(alone):
    alone.run(check_schedule_plan)


def check_refusals():
    with parallel_state():
        with pytest.raises(TypeError, match="must hold a GPTModel"):
            patch(torch.nn.Linear(2, 2))
        with pytest.raises(TypeError, match="got z_loss"):
            patch(make_model(), z_loss=0.1)
        with pytest.raises(ValueError, match="max_scratch"):
            patch(make_model(), max_scratch=-1)
        for path, value, error, message in [
            ("forward", lambda input_ids, labels: None, ImportError, "lacks .*output_processor"),
            ("_scale_logits", torch.tanh, flce.FusionError, "_scale_logits, got .*tanh"),
            ("vocab_parallel_cross_entropy", squared, flce.FusionError, "plain cross-entropy"),
            ("output_layer", torch.nn.Linear(32, 128), flce.FusionError, "Linear.forward, got"),
            ("output_layer.gtp_remat_size", 2, flce.FusionError, "generalized tensor"),
            ("config.defer_embedding_wgrad_compute", True, flce.FusionError, "turn it off"),
        ]:
            model, (owner, _, name) = make_model(), path.rpartition(".")
            setattr(getattr(model, owner) if owner else model, name, value)
            with pytest.raises(error, match=message):
                patch(model)
        model = patch(make_model())
        model.output_layer.register_forward_hook(lambda *_: None)
        with pytest.raises(flce.FusionError, match="forward hook"):
            model(**make_inputs(0))


def test_what_cannot_be_fused_is_refused(alone):
    alone.run(check_refusals)
