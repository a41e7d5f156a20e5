"""`flce bench` and `flce plot`, on the CPU and at small sizes."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from matplotlib import pyplot

from flce.bench import charts, plot
from flce.bench.accuracy import DRAWS
from flce.bench.errors import BenchError
from flce.bench.measure import CpuMeter, Step
from flce.bench.operations import OPERATIONS
from flce.bench.operations.linear_cross_entropy import eager
from flce.bench.results import read_rows
from flce.bench.verify import verify
from flce.bench.workloads import Workload

QUICK = "bench --device cpu --window 0.001 --rounds 1 --csv results.csv --vocab 200"
SMALL = f"{QUICK} --hidden 16"


@pytest.fixture
def rows(tmp_path):
    def matching(**wanted):
        every = read_rows(tmp_path / "results.csv")
        return [row for row in every if wanted.items() <= row.items()]

    return matching


@pytest.fixture
def providers(monkeypatch):
    def add(name, function):
        monkeypatch.setitem(OPERATIONS["fused_linear_cross_entropy"].providers, name, function)

    return add


@pytest.mark.parametrize("kernel", OPERATIONS)
@pytest.mark.parametrize("ignored", [0, 0.5])
def test_every_operation_in_every_mode(flce, rows, kernel, ignored):
    modes = ["forward", "backward", "full", "no-grad-forward"]
    printed = flce(
        f"{QUICK} --kernel-name {kernel} --tokens 24 --ignored {ignored} "
        f"--providers floor flce eager --modes {' '.join(modes)}"
    )
    assert printed.count("peak MiB") == len(modes)
    assert rows(metric_name="status") == []
    speeds = rows(kernel_name=kernel, metric_name="speed", metric_unit="ms")
    assert len(speeds) == len(rows(metric_name="memory")) == 3 * len(modes)
    for row in speeds:
        assert 0 < float(row["y_value_20"]) <= float(row["y_value_50"]) <= float(row["y_value_80"])
    assert len(rows(metric_name="throughput", kernel_operation_mode="full")) == 3


def test_a_narrow_terminal_loses_no_digit(flce, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    printed = flce(f"{SMALL} --tokens 24 --providers floor flce")
    (line,) = (line for line in printed.splitlines() if line.split()[:1] == ["flce"])
    assert "…" not in line
    assert line.split()[-1] == "torch"


@pytest.mark.parametrize("kernel", OPERATIONS)
def test_each_row_of_flce_shows_its_backend(flce, kernel):
    printed = flce(f"{QUICK} --kernel-name {kernel} --tokens 24 --providers flce eager")
    lines = {line.split()[0]: line.split()[-1] for line in printed.splitlines() if line.strip()}
    assert (lines["provider"], lines["flce"]) == ("backend", "torch")
    assert float(lines["eager"]) < 1e-5  # its error is its last cell


def test_the_published_floor_multiplies_the_real_gradient():
    operation = OPERATIONS["fused_linear_cross_entropy"]
    workload = Workload(24, 16, 128, torch.float32, weights="linear")
    input, head, target = inputs = operation.make_inputs(workload, torch.device("cpu"))
    assert 0.24 < head.abs().max() <= 16**-0.5
    expected = torch.autograd.grad(eager(input, head, target), (input, head))
    torch.testing.assert_close(operation.published_floor(inputs, "backward").run(), expected)


def test_other_weights_are_another_config(flce, rows):
    for weights in ("unit", "linear"):
        flce(f"{SMALL} --tokens 8 --providers flce --weights {weights}")
    configs = [json.loads(row["extra_benchmark_config_str"]) for row in rows(metric_name="speed")]
    assert [config.get("weights") for config in configs] == [None, "linear"]


def test_a_provider_without_figures_gets_a_row_and_the_sweep_goes_on(flce, rows, providers):
    def raising(error):
        def loss(*inputs):
            raise error

        return lambda workload: loss

    providers("absent", lambda workload: __import__("no_such_package"))
    providers("greedy", raising(torch.OutOfMemoryError()))
    providers("broken", raising(RuntimeError("[bad] launch\nmore")))
    providers("wrong", lambda workload: lambda x, w, y: eager(x, 0.5 * w + 0.5 * w.detach(), y))
    printed = flce(f"{SMALL} --tokens 8 9 --providers absent greedy broken wrong flce")
    reasons = {row["kernel_provider"]: row["metric_unit"] for row in rows(metric_name="status")}
    assert reasons == {
        "absent": "not installed: No module named 'no_such_package'",
        "greedy": "out of memory",
        "broken": "failed: RuntimeError: [bad] launch",
        "wrong": "disagrees with eager: gradient 2 is off by 0.5 of its norm",
    }
    assert all(f"{name}: {reason}" in " ".join(printed.split()) for name, reason in reasons.items())
    assert [row["x_value"] for row in rows(metric_name="speed")] == ["8", "9"]


@pytest.mark.slow
def test_the_auto_chunker_says_when_it_declines(flce):
    printed = flce(f"{SMALL} --tokens 8 --providers auto-chunker-4", status=1)
    assert "auto-chunker-4: declines to chunk this shape" in printed


def test_an_interrupted_sweep_keeps_what_it_finished(flce, rows, providers):
    def interrupted(workload):
        if workload.tokens == 9:
            raise KeyboardInterrupt
        return eager

    providers("slow", interrupted)
    assert "interrupted" in flce(f"{SMALL} --tokens 8 9 --providers slow", status=130)
    assert {row["x_value"] for row in rows()} == {"8"}


def test_a_second_run_keeps_the_first_unless_told(flce, rows):
    command = f"{SMALL} --tokens 8 --providers flce"
    flce(command)
    first = rows()
    assert "kept 3 older rows" in flce(command)
    assert rows() == first
    flce(f"{command} --overwrite")
    assert len(rows()) == 3
    assert rows() != first


def test_a_model_preset_and_a_chrome_trace(flce, rows, tmp_path):
    flce(f"{QUICK} --model gpt2 --tokens 8 --providers eager --trace traces")
    config = json.loads(rows()[0]["extra_benchmark_config_str"])
    assert config == {"H": 768, "V": 200, "dtype": "torch.float32"}
    (trace,) = (tmp_path / "traces").iterdir()
    assert "aten::mm" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


def test_the_usual_sweeps():
    linear, logits = OPERATIONS["fused_linear_cross_entropy"], OPERATIONS["cross_entropy"]
    tokens = [workload.tokens for workload in linear.sweeps["N"](Workload(1, 1, 1))]
    assert tokens == sorted(tokens)
    assert tokens[::2] == [4096, 8192, 16384, 32768]
    assert all(ragged % 2 for ragged in tokens[1::2])
    shapes = [(each.tokens, each.vocab) for each in logits.sweeps["V"](logits.default)]
    assert [shapes[0], *shapes[-3:]] == [
        (32768, 256),
        (32768, 65536),
        (16384, 2**17),
        (8192, 2**18),
    ]


@pytest.mark.parametrize(
    ("tokens", "hidden", "arguments"),
    [
        (16384, 768, {"chunk_size": 4096}),
        (16384, 4096, {"chunk_size": 4224}),
        (4096, 4096, {"chunk_size": 4224, "use_scaled_exp": False}),
    ],
)
def test_quack_is_spared_the_chunk_that_it_raises_on(monkeypatch, tokens, hidden, arguments):
    quack = SimpleNamespace(chunked_linear_cross_entropy=dict)
    monkeypatch.setitem(sys.modules, "quack.linear_cross_entropy", quack)
    provider = OPERATIONS["fused_linear_cross_entropy"].providers["quack"]
    assert provider(Workload(tokens, hidden, 128256))() == arguments


def test_cpu_peak_memory_counts_what_is_held_at_once():
    def allocate():
        first, second = torch.empty(1000), torch.empty(500)
        del first, second
        return torch.empty(1200)

    assert CpuMeter().peak_bytes(Step(allocate)) == 6000


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SMALL} --providers ligre", "no provider 'ligre'; choose from floor, flce"),
        (f"{SMALL} --tokens 1 2 --sweep H", "a sweep has one axis, got H and N"),
        (f"{SMALL} --kernel-name jsd", "jsd has no hidden size"),
        (f"{SMALL} --memory-snapshot out", "--memory-snapshot needs a CUDA GPU"),
        (f"{SMALL} --queued", "--queued needs a CUDA GPU"),
        ("plot missing.csv", "cannot read missing.csv"),
    ],
)
def test_mistakes_get_one_line(flce, command, message):
    (line,) = flce(command, status=1).splitlines()
    assert message in line


def test_plot_filters_and_keeps_pictures_unless_told(flce, tmp_path):
    flce(f"{SMALL} --tokens 8 16 --providers floor flce eager --modes forward full")
    command = "plot results.csv --metric-name speed --kernel-operation-mode full --gpu cpu"
    assert flce(f"{command} --config H=16 dtype=float32").count("Wrote") == 1
    (picture,) = (tmp_path / "results" / "plots").iterdir()
    picture.write_bytes(b"mine")
    assert "Kept" in flce(command)
    assert picture.read_bytes() == b"mine"
    flce(f"{command} --overwrite")
    assert picture.read_bytes().startswith(b"\x89PNG")
    trade_off = "plot results.csv --time-vs-memory --x-value 16 --kernel-operation-mode full"
    assert flce(trade_off).count("Wrote") == 1
    assert "no row has kernel_name jsd; there is fused" in flce(f"{command} --kernel-name jsd", 1)
    assert "--display needs a screen" in flce(f"{command} --display", 1)


def test_lines_carry_the_medians_and_their_percentiles(flce, rows):
    flce(f"{SMALL} --tokens 16 8 --providers flce --window 0.02")
    speeds = rows(metric_name="speed")
    (chart,) = plot.line_charts(speeds)
    figure = charts.render(chart)
    (axes,) = figure.axes
    pyplot.close(figure)
    ((line, _, (bars,)),) = axes.containers
    assert list(line.get_xdata()) == [8, 16]
    assert list(line.get_ydata()) == [float(row["y_value_50"]) for row in speeds[::-1]]
    ends = [float(speeds[1][name]) for name in ("y_value_20", "y_value_80")]
    assert list(bars.get_segments()[0][:, 1]) == pytest.approx(ends)


@pytest.mark.slow
def test_runs_as_a_module():
    command = [sys.executable, "-m", "flce", "bench", "--help"]
    assert "liger-large-chunks" in subprocess.check_output(command, text=True)


@pytest.mark.gpu
def test_on_a_gpu_with_a_memory_snapshot(flce, rows, tmp_path):
    flce(f"{SMALL} --device cuda --tokens 256 --providers floor flce eager --memory-snapshot out")
    (memory,) = rows(kernel_provider="floor", metric_name="memory")
    assert float(memory["y_value_50"]) * 2**20 >= 256 * 256 * 2
    assert len(list((tmp_path / "out").glob("*.pickle"))) == 3


@pytest.mark.gpu
def test_queued_calls_get_rows_of_their_own(flce, rows):
    for flag in ("", "--queued"):
        flce(f"{SMALL} --device cuda --tokens 256 --providers eager --modes backward {flag}")
    configs = [json.loads(row["extra_benchmark_config_str"]) for row in rows(metric_name="speed")]
    assert [config.get("queued") for config in configs] == [None, True]


def test_random_gradients_are_verified_by_their_mean():
    inputs = (torch.ones(4096, requires_grad=True),)
    expected = {"loss": torch.tensor(4096.0), "gradient 1": torch.ones(4096)}

    def noisy(input, bias=0.0):
        return input.sum() + ((input - input.detach()) * (0.1 * torch.randn(4096) + bias)).sum()

    assert verify(noisy, inputs, expected, DRAWS) == pytest.approx(0.1, rel=0.1)
    for function, draws in [(noisy, 1), (lambda input: noisy(input, 0.06), DRAWS)]:
        with pytest.raises(BenchError, match="gradient 1 is off"):
            verify(function, inputs, expected, draws)
