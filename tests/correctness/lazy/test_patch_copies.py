"""Copies, replicas, threads and single-process wrappers of a patched model."""

import copy
import functools
import gc
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, cpu_offload, dispatch_model
from accelerate.hooks import remove_hook_from_module
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from accelerate.utils.other import compile_regions_deepspeed
from harness import assert_near
from patched import HEADS, NoLogits, assert_fused_like_stock, step
from stored.toy import Toy
from tiny_models import make_inputs, make_model

import flce
from flce import reference

BFLOAT16 = (6e-3, 2e-2)


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(True)


def in_both_orders(test):
    orders = {
        "patched first": lambda model, wrap: wrap(flce.patch(model)),
        "wrapped first": lambda model, wrap: flce.patch(wrap(model)),
    }
    return pytest.mark.parametrize("combine", orders.values(), ids=orders)(test)


def with_a_device_map(model):
    return dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "deepcopy with a device map"])
def test_a_copy_is_patched_and_uses_its_own_weights(how):
    model = flce.patch(make_model())
    model = with_a_device_map(model) if "device map" in how else model
    twin = pickle.loads(pickle.dumps(model)) if how == "pickle" else copy.deepcopy(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_fused_like_stock(twin)
    assert model(**make_inputs()).logits is None


@in_both_orders
def test_a_copy_under_mixed_precision(accelerator, combine):
    model, inputs = combine(make_model(), accelerator.prepare), make_inputs()
    twin = copy.deepcopy(model)
    before = twin(**inputs).loss
    model.lm_head.weight.data.mul_(3)
    assert twin(**inputs).loss == before != model(**inputs).loss
    assert_fused_like_stock(twin, bounds=BFLOAT16)


@in_both_orders
@pytest.mark.parametrize("again", [False, True])
def test_unwrapping_keeps_the_patch(accelerator, combine, again):
    model = combine(make_model(), accelerator.prepare)
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_fused_like_stock(flce.patch(model) if again else model)


@in_both_orders
@pytest.mark.parametrize("removed", [False, True])
def test_a_device_map(combine, removed):
    model = combine(make_model(), with_a_device_map)
    if removed:
        remove_hook_from_module(model, recurse=True)
    assert_fused_like_stock(model)
    assert flce.patch(model)(**make_inputs()).logits is None


@in_both_orders
def test_an_offloaded_head(combine):
    model, inputs = make_model(), make_inputs()
    expected = model(**inputs).loss
    output = combine(model, lambda model: cpu_offload(model, "cpu"))(**inputs)
    assert model.lm_head.weight.is_meta
    assert output.logits is None
    assert torch.allclose(output.loss, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("head_on", ["cpu", 0])
def test_a_head_on_another_device(head_on):
    model = make_model()
    places = {"model": 0 if head_on == "cpu" else "cpu", "lm_head": head_on}
    model = flce.patch(dispatch_model(model, places, main_device="cpu"))
    trained = (model.lm_head.weight, model.model.norm.weight)
    output = model(**make_inputs(0))
    ours = torch.autograd.grad(output.loss, trained)
    theirs = torch.autograd.grad(flce.unpatch(model)(**make_inputs(0)).loss, trained)
    assert output.logits is None
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, expected, 1e-4)


def with_a_closure(model):
    forward = model.forward
    model.forward = lambda **inputs: forward(**inputs)
    return model


def in_place(model, **options):
    compile_regions_deepspeed(model, **options)
    return model


@pytest.fixture
def _fresh_compiler():
    torch._dynamo.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "flce")
        yield


@pytest.mark.quick_cases(1)
@in_both_orders
@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize(
    ("compile", "head", "fullgraph"),
    [(compile_regions, "plain", True), (compile_regions, "lora", False), (in_place, "plain", True)],
)
def test_regional_compilation(combine, compile, head, fullgraph):
    runs, inputs = [], make_inputs()

    def counting(graph, _):
        return lambda *args: runs.append(len(graph.graph.nodes)) or graph(*args)

    model = HEADS[head]()
    model.config.use_cache = False
    model = combine(model, lambda model: compile(model, backend=counting, fullgraph=fullgraph))
    step(model, inputs)
    assert max(runs) > 30, "the layer is one graph"
    assert model.eval()(**inputs).logits is not None
    assert_fused_like_stock(model.train())


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("copy_of", [copy.copy, lambda m: compile_regions(m, backend="eager")])
@pytest.mark.parametrize("wrap", ["mixed precision", "device map", "closure"])
@in_both_orders
def test_a_shallow_copy_of_a_model_with_a_forward_of_its_own(accelerator, combine, wrap, copy_of):
    wrap = {"device map": with_a_device_map, "closure": with_a_closure}.get(
        wrap, accelerator.prepare
    )
    stock, inputs = make_model(), make_inputs()
    output, gradients = step(copy_of(combine(copy.deepcopy(stock), wrap)), inputs)
    assert output.logits is None
    expected = step(wrap(stock), inputs)[1]
    assert_near(gradients, expected, BFLOAT16[1] if wrap == accelerator.prepare else 1e-4)


@pytest.mark.usefixtures("_fresh_compiler")
def test_regions_under_a_device_map_run_compiled_as_they_do_unpatched():
    compiled = []
    for model in (make_model(), flce.patch(make_model())):
        graphs = []
        backend = functools.partial(lambda graphs, graph, _: graphs.append(graph) or graph, graphs)
        torch._dynamo.reset()
        step(compile_regions(with_a_device_map(model), backend=backend), make_inputs())
        compiled.append(bool(graphs))
    assert compiled[0] == compiled[1]


def test_a_shallow_copy_is_unpatched_alone():
    model = flce.patch(make_model())
    assert_fused_like_stock(copy.copy(model))
    with NoLogits(18):
        step(model, make_inputs())


def replica_of(module):
    """Do what DataParallel does for a second GPU."""
    twin = module._replicate_for_data_parallel()
    twin._modules = {name: replica_of(child) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        setattr(twin, name, None if parameter is None else 2 * parameter)
    return twin


def test_a_data_parallel_replica_uses_its_own_weights():
    model, inputs, gradients = make_model(), make_inputs(), []
    for twin in (replica_of(flce.patch(model)), None):
        twin = twin or replica_of(flce.unpatch(model))
        output = twin(**inputs)
        gradients.append(torch.autograd.grad(output.loss, twin.lm_head.weight)[0])
        assert (output.logits is None) == (len(gradients) == 1)
    assert_near(*gradients, 1e-5)


def test_two_threads_inside_the_head_at_once():
    model, batches = make_model(), [make_inputs(), make_inputs()]
    expected = [model(**batch) for batch in batches]
    meeting = threading.Barrier(3, timeout=60)
    flce.patch(model).lm_head.register_forward_pre_hook(lambda *_: [meeting.wait(), None][1])

    def without_labels():
        with torch.no_grad():
            return model(batches[0]["input_ids"]).logits

    with ThreadPoolExecutor(3) as pool:
        logits = pool.submit(without_labels)
        outputs = list(pool.map(lambda batch: model(**batch), batches))
    assert torch.allclose(logits.result(), expected[0].logits, atol=1e-6)
    for output, stock in zip(outputs, expected, strict=True):
        assert output.logits is None
        assert torch.allclose(output.loss, stock.loss)


@pytest.mark.parametrize("head", ["plain", "bias after"])
def test_a_deleted_model_is_freed_at_once(head):
    step(flce.patch(HEADS[head](), return_stats=True), make_inputs())  # one-time imports
    gc.disable()
    try:
        model = flce.patch(HEADS[head](), return_stats=True)
        step(model, make_inputs())
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.fixture(params=["", "9da990a"], ids=["9322faf", "9da990a"])
def stored(request):
    """These releases wrote them, with `stored/write.py`."""
    folder = Path(__file__).parents[1] / "stored" / request.param
    return lambda name: pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["patched", "patched_then_wrapped", "wrapped_then_patched"])
def test_a_model_pickled_by_an_earlier_release_trains_fused(stored, name):
    model, inputs = stored(name), make_inputs()
    assert isinstance(model, Toy)
    assert model.eval()(**inputs)["logits"] is None  # it was patched with loss_only
    model = pickle.loads(pickle.dumps(model)).train()
    ours, theirs = model(**inputs), flce.unpatch(model)(**inputs)
    assert ours["logits"] is None
    assert theirs["logits"] is not None
    assert_near(
        *(torch.autograd.grad(x["loss"], model.head.weight)[0] for x in (ours, theirs)), 1e-5
    )


@pytest.mark.slow
def test_such_models_open_before_anything_has_imported_flce():
    folder = Path(__file__).parents[1]
    paths = list(folder.glob("stored/**/*patched*.pickle"))
    assert len(paths) == 6
    program = """
import pickle, sys
sys.path.append(sys.argv[1])
for path in sys.argv[2:]:
    for name in [name for name in sys.modules if name.startswith("flce.integrations")]:
        del sys.modules[name]
    with open(path, "rb") as file:
        assert pickle.load(file)._flce_settings["chunk_size"] == 4
"""
    subprocess.run(
        [sys.executable, "-c", program, folder, *paths], cwd=folder.parents[1], check=True
    )


def test_a_loss_module_pickled_by_an_earlier_release_keeps_its_options(stored):
    arguments = (torch.randn(5, 8), torch.randn(12, 8), torch.arange(5))
    expected = reference.linear_cross_entropy(*arguments, label_smoothing=0.25)
    assert_near(stored("loss_module")(*arguments), expected, 1e-5)


def test_a_distillation_module_pickled_by_an_earlier_release_keeps_its_options(stored):
    heads = [torch.randn(rows, 8) for rows in (5, 12, 5, 12)]
    assert_near(
        stored("distillation_module")(*heads), reference.linear_jsd(*heads, beta=0.25), 1e-5
    )


def test_such_a_module_takes_a_budget(stored):
    module = stored("loss_module")
    module.max_scratch = 1
    with pytest.raises(ValueError, match="max_scratch=1 is too small"):
        module(torch.randn(5, 8), torch.randn(12, 8), torch.arange(5))
