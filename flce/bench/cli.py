"""The command line: `flce bench` and `flce plot`."""

import argparse
import contextlib
import importlib
import math
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import flce
from flce.bench.errors import BenchError
from flce.bench.operations import OPERATIONS
from flce.bench.workloads import MODELS, Mode

_BENCH_EXAMPLES = """examples:
  flce bench --model gpt2 --providers floor flce eager
  flce bench --sweep N --modes forward backward full --csv results.csv
  flce bench --vocab 32000 128256 --tokens 8192 --providers all --trace traces
"""
_PLOT_EXAMPLES = """examples:
  flce plot results.csv --kernel-name fused_linear_cross_entropy --metric-name speed
  flce plot results.csv --time-vs-memory --gpu H100 --config H=4096 --x-value 16384
  flce plot history --gpu H200 --case test_default --overwrite
"""


def _checked(kind: type, accepts: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if accepts(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")

    return parse


_COUNT = _checked(int, lambda value: value > 0, "a positive whole number")
_SECONDS = _checked(float, lambda value: 0 < value < math.inf, "a positive number")
_SHARE = _checked(float, lambda value: 0 <= value < 1, "at least 0 and below 1")
_SETTING = _checked(str, lambda text: "=" in text, "KEY=VALUE")


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--kernel-name", choices=OPERATIONS, default=next(iter(OPERATIONS)), metavar="NAME",
        help="the operation: %(choices)s (default: %(default)s)")  # fmt: skip
    add("--model", choices=MODELS, metavar="NAME",
        help="take H and V from %(choices)s (default: llama-3-8b's; small on a CPU)")  # fmt: skip
    for flag, axis in (("--tokens", "N"), ("--hidden", "H"), ("--vocab", "V")):
        add(flag, type=_COUNT, nargs="+", metavar=axis, help="one size, or several to sweep")
    add("--sweep", choices=["N", "H", "V"], help="sweep this size over its usual range")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="(default: the operation's)")
    add("--ignored", type=_SHARE, default=0.0, metavar="SHARE", help="labels to ignore, at random")
    add("--weights", choices=["unit", "linear"], default="unit",
        help="a head that gives logits of unit variance, or nn.Linear's initial one")  # fmt: skip

    add = parser.add_argument_group("measurement").add_argument
    add("--providers", nargs="+", metavar="NAME",
        help="what to measure, or 'all' (default: all but those in brackets below)")  # fmt: skip
    add("--modes", nargs="+", choices=get_args(Mode), default=["full"], metavar="MODE",
        help="%(choices)s (default: full, which is forward and backward)")  # fmt: skip
    add("--window", type=_SECONDS, default=1.5, metavar="SECONDS",
        help="how long a provider runs at a stretch (default: %(default)s)")  # fmt: skip
    add("--rounds", type=_COUNT, default=2, help="windows a provider (default: %(default)s)")
    add("--queued", action="store_true",
        help="queue each call behind other GPU work, to time it without the host")  # fmt: skip
    add("--device", choices=["cuda", "cpu"], help="(default: cuda, if there is one)")

    add = parser.add_argument_group("output").add_argument
    add("--csv", type=Path, metavar="FILE", help="merge the results into this file")
    add("--overwrite", action="store_true", help="replace rows that the file already holds")
    add("--trace", type=Path, metavar="FOLDER", help="write a Chrome trace of each step")
    add("--memory-snapshot", type=Path, metavar="FOLDER", help="write CUDA memory snapshots")


def _add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="FILE_OR_FOLDER",
        help="a results file of flce's or of Liger's, or a history of the gate's")  # fmt: skip
    add = parser.add_argument_group("filters").add_argument
    add("--kernel-name", nargs="+", metavar="NAME", help="the operation")
    add("--metric-name", nargs="+", metavar="NAME", help="speed, memory or throughput")
    add("--kernel-operation-mode", nargs="+", metavar="MODE", help="such as forward or full")
    add("--gpu", nargs="+", metavar="TEXT", help="part of the GPU's name")
    add("--config", type=_SETTING, nargs="+", metavar="KEY=VALUE",
        help="settings that a row must have, such as H=4096")  # fmt: skip
    add("--x-value", nargs="+", metavar="X", help="points of the sweep")
    add("--case", nargs="+", metavar="TEXT", help="part of a test's name, in a history")

    add = parser.add_argument_group("output").add_argument
    add("--time-vs-memory", action="store_true", help="draw time against memory, at each x")
    add("--output", type=Path, default=Path("results/plots"), metavar="FOLDER",
        help="where the pictures go (default: %(default)s)")  # fmt: skip
    add("--overwrite", action="store_true", help="replace pictures that are already there")
    add("--display", action="store_true", help="also show the pictures in windows")


def _provider_list() -> str:
    lines = ["providers:"]
    for name, operation in OPERATIONS.items():
        names = [f"[{p}]" if p in operation.opt_in else p for p in ("floor", *operation.providers)]
        text = f"  {name}: {' '.join(names)}"
        lines += textwrap.wrap(text, 78, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("flce", description="Benchmark flce and plot the results.")
    parser.add_argument("--version", action="version", version=flce.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
        raw = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=raw
        )

    summary = "Measure error, time and peak memory beside other implementations."
    _add_bench_arguments(command("bench", summary, f"{_provider_list()}\n\n{_BENCH_EXAMPLES}"))
    summary = "Draw each configuration of a results file, or each case of a history over time."
    _add_plot_arguments(command("plot", summary, _PLOT_EXAMPLES))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "bench" and arguments.overwrite and not arguments.csv:
        parser.error("--overwrite needs --csv")
    try:
        _load(arguments.command).run(arguments)
    except (BenchError, OSError) as error:
        print(f"flce {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"flce {arguments.command}: interrupted; finished work is kept", file=sys.stderr)
        return 130
    return 0


def _load(command: str) -> ModuleType:
    try:
        return importlib.import_module(f"flce.bench.{command}_command")
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise BenchError(f"needs {package}, which flce's bench extra installs") from None
