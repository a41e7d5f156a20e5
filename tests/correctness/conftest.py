import pytest
import torch
from filelock import FileLock
from harness import DEVICE, FAST_ROUTES
from quick_interpreter import speed_up
from ranks import Ranks
from sampling import mark_slow_cases

from flce.integrations.trl import unpatch_trl
from flce.problem import describe


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marker
def pytest_collection_modifyitems(items):
    mark_slow_cases(items)


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    speed_up()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leave_the_memory_to_other_workers():
    yield
    if DEVICE == "cuda" and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(params=FAST_ROUTES, ids=str)
def route(request):
    """Each way to compute the loss. Choose others with `harness.on_routes`."""
    route = request.param
    if route.name == "fused" and not describe(torch.device(DEVICE), "triton").has_fused_kernels:
        pytest.skip("the fused route needs a Hopper GPU or the interpreter")
    return route


@pytest.fixture
def _most_of_the_memory(tmp_path_factory):
    """Let one large GPU test run at a time, whatever the number of xdist workers."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large-gpu-test.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


@pytest.fixture
def trl_utils(monkeypatch):
    """TRL's module that the hook patches, restored afterwards."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    utils = pytest.importorskip("trl.trainer.utils")
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **_: None)
    yield utils
    unpatch_trl()


@pytest.fixture(scope="session")
def distilgpt2_batch():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    text = (
        "The Python Software Foundation is a non-profit organization. It was the best of times, "
        "it was the worst of times.\n\nhttp://www.example.com/index.html\n\nThe United States of "
        "America has fifty states, and New York City is the largest city in the United States."
    )
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        hidden = model.transformer(tokens).last_hidden_state[0, :-1]
    return hidden, model.lm_head.weight.detach(), tokens[0, 1:]
