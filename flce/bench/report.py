"""A workload's results as a table for people, and as rows for the CSV."""

import json
from datetime import datetime

import numpy
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from flce.bench.measure import MIB, installed_version
from flce.bench.results import STATUS, Y_COLUMNS, Row
from flce.bench.sweep import FLOOR, Result
from flce.bench.workloads import Operation, Workload

AXES = {"N": "tokens", "H": "hidden", "V": "vocab"}
_AXIS_LABELS = {"N": "tokens", "H": "hidden size", "V": "vocabulary size"}


def _sizes(operation: Operation, workload: Workload) -> dict[str, int]:
    axes = [axis for axis in AXES if axis != "H" or operation.uses_hidden]
    return {axis: getattr(workload, AXES[axis]) for axis in axes}


def describe(operation: Operation, workload: Workload) -> str:
    sizes = " ".join(f"{axis}={size}" for axis, size in _sizes(operation, workload).items())
    ignored = f", {workload.ignored:.0%} ignored" if workload.ignored else ""
    queued = ", queued" if workload.queued else ""
    weights = ", nn.Linear's weights" if workload.weights == "linear" else ""
    return f"{sizes} {str(workload.dtype).removeprefix('torch.')}{ignored}{weights}{queued}"


def _metrics(operation: Operation, workload: Workload, result: Result) -> dict[str, list[float]]:
    """Return each metric's median, and its 20th and 80th percentiles."""
    seconds, peaks = numpy.array(result.seconds), numpy.array(result.peak_bytes)
    samples = {"speed": 1e3 * seconds, "memory": peaks / MIB}
    if work := operation.work(workload, result.mode):
        samples["throughput"] = work / seconds
    return {name: numpy.percentile(each, [50, 20, 80]).tolist() for name, each in samples.items()}


def table(operation: Operation, workload: Workload, results: list[Result], device: str) -> Table:
    title = f"{operation.name}, {results[0].mode}: {describe(operation, workload)}, on {device}"
    figures = ("ms", "20%-80%", "/ floor", operation.throughput_unit, "peak MiB", "error")
    grid = Table(
        Column("provider", no_wrap=True),
        *(Column(heading, justify="right", no_wrap=True) for heading in figures),
        Column("backend", no_wrap=True),
        title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True,
        caption=Text("\n".join(f"{r.provider}: {r.failure}" for r in results if r.failure)),
        caption_justify="left",
    )  # fmt: skip
    measured = {r.provider: _metrics(operation, workload, r) for r in results if not r.failure}
    for result in results:
        if not (metrics := measured.get(result.provider)):
            grid.add_row(result.provider, "-", style="dim")
            continue
        median, low, high = metrics["speed"]
        grid.add_row(
            result.provider,
            f"{median:.4g}",
            f"{low:.4g}-{high:.4g}",
            f"{median / measured[FLOOR]['speed'][0]:.3f}" if FLOOR in measured else "",
            f"{metrics['throughput'][0]:.4g}" if "throughput" in metrics else "",
            f"{metrics['memory'][0]:.0f}",
            "" if result.error is None else f"{result.error:.1e}",
            result.backend,
        )
    return grid


def print_whole(console: Console, grid: Table) -> None:
    """Print at full width, since Rich would cut digits off to fit a narrow terminal."""
    grid.width = console.measure(grid, options=console.options.update_width(1000)).maximum
    console.print(grid, crop=False)


def csv_rows(
    operation: Operation, workload: Workload, axis: str, results: list[Result], device: str
) -> list[Row]:
    config: dict[str, object] = {**_sizes(operation, workload), "dtype": str(workload.dtype)}
    if workload.ignored:
        config["ignored"] = workload.ignored
    if workload.weights != "unit":
        config["weights"] = workload.weights
    if workload.queued:
        config["queued"] = True
    shared = {
        "kernel_name": operation.name,
        "x_name": axis,
        "x_label": _AXIS_LABELS[axis],
        "x_value": str(config.pop(axis)),
        "extra_benchmark_config_str": json.dumps(config),
        "gpu_name": device,
        "timestamp": datetime.now().strftime("%Y-%m-%d %H:%M:%S"),
        "liger_version": installed_version("liger-kernel"),
    }
    # Liger's data says MB for 2^20 bytes.
    units, rows = {"speed": "ms", "memory": "MB", "throughput": operation.throughput_unit}, []
    for result in results:
        row = {**shared, "kernel_provider": result.provider, "kernel_operation_mode": result.mode}
        if result.failure:
            rows.append({**row, "metric_name": STATUS, "metric_unit": result.failure})
            continue
        for name, spread in _metrics(operation, workload, result).items():
            values = zip(Y_COLUMNS, map(repr, spread), strict=True)
            rows.append({**row, "metric_name": name, "metric_unit": units[name], **dict(values)})
    return rows
