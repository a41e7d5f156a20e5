"""`flce bench`."""

import argparse
import dataclasses
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from flce.bench import report
from flce.bench.errors import BenchError
from flce.bench.measure import CpuMeter, GpuMeter, Meter
from flce.bench.operations import OPERATIONS
from flce.bench.results import locked_rows, merge_rows
from flce.bench.sweep import FLOOR, Settings, measure_workload
from flce.bench.workloads import MODELS, Operation, Workload, along

# Sizes that a CPU measures in seconds.
_CPU_SIZES: dict[str, Any] = {"tokens": 4096, "hidden": 64, "vocab": 16000, "dtype": torch.float32}


def run(arguments: argparse.Namespace) -> None:
    operation, meter = OPERATIONS[arguments.kernel_name], _meter(arguments)
    axis, workloads = _workloads(operation, arguments, meter)
    settings = Settings(
        _providers(operation, arguments.providers),
        list(dict.fromkeys(arguments.modes)),
        arguments.window,
        arguments.rounds,
        arguments.trace,
        arguments.memory_snapshot,
    )
    if arguments.csv:
        with locked_rows(arguments.csv):
            pass  # fail now, not after the first measurement

    console, kept, measured = Console(markup=False, highlight=False), 0, False
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # A refresh thread would compete with launch-bound steps for the interpreter.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(workloads) * len(settings.modes))
        for workload in workloads:
            progress.update(task, description=report.describe(operation, workload), refresh=True)
            for results in measure_workload(operation, workload, settings, meter):
                report.print_whole(console, report.table(operation, workload, results, meter.name))
                if arguments.csv:
                    rows = report.csv_rows(operation, workload, axis, results, meter.name)
                    kept += merge_rows(arguments.csv, rows, arguments.overwrite)
                measured |= any(result.failure is None for result in results)
                progress.update(task, advance=1, refresh=True)
    if arguments.csv:
        note = f"; it kept {kept} older rows, which --overwrite replaces" if kept else ""
        print(f"Results are in {arguments.csv}{note}")
    if not measured:
        raise BenchError("no provider could be measured")


def _meter(arguments: argparse.Namespace) -> Meter:
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise BenchError("--device cuda needs a CUDA GPU, and none is available")
    if device == "cpu" and (arguments.memory_snapshot or arguments.queued):
        raise BenchError(
            f"--{'queued' if arguments.queued else 'memory-snapshot'} needs a CUDA GPU"
        )
    return GpuMeter() if device == "cuda" else CpuMeter()


def _providers(operation: Operation, names: list[str] | None) -> list[str]:
    known = [FLOOR, *operation.providers]
    if names is None:
        return [name for name in known if name not in operation.opt_in]
    if unknown := [name for name in names if name not in (*known, "all")]:
        raise BenchError(
            f"{operation.name} has no provider {unknown[0]!r}; choose from {', '.join(known)}"
        )
    return known if "all" in names else list(dict.fromkeys(names))


def _workloads(
    operation: Operation, arguments: argparse.Namespace, meter: Meter
) -> tuple[str, list[Workload]]:
    """Return the axis of the sweep, and its workloads."""
    changes = dict(_CPU_SIZES) if meter.device.type == "cpu" else {}
    if arguments.model:
        changes["hidden"], changes["vocab"] = MODELS[arguments.model]
    if arguments.dtype:
        changes["dtype"] = getattr(torch, arguments.dtype)
    given = {axis: getattr(arguments, size) for axis, size in report.AXES.items()}
    given = {axis: values for axis, values in given.items() if values}
    if not operation.uses_hidden and "H" in (*given, arguments.sweep):
        raise BenchError(f"{operation.name} has no hidden size")
    if not operation.uses_hidden and arguments.weights != "unit":
        raise BenchError(f"{operation.name} has no weights")
    changes |= {report.AXES[axis]: values[0] for axis, values in given.items()}
    changes |= {name: getattr(arguments, name) for name in ("ignored", "queued", "weights")}
    base = dataclasses.replace(operation.default, **changes)

    axes = {axis for axis, values in given.items() if len(values) > 1} | {arguments.sweep} - {None}
    if len(axes) > 1:
        raise BenchError(f"a sweep has one axis, got {' and '.join(sorted(axes))}")
    axis = axes.pop() if axes else next(iter(operation.sweeps))
    if axis in given:
        return axis, along(report.AXES[axis], given[axis])(base)
    if not arguments.sweep:
        return axis, [base]
    workloads = operation.sweeps[axis](base)
    if "N" in given:  # an explicit N overrides a sweep's smaller N for wide workloads
        workloads = [dataclasses.replace(w, tokens=base.tokens) for w in workloads]
    return axis, workloads
