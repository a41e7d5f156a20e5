"""Replace the private loss functions of TRL's trainers, which bypass a patched model's loss."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module, metadata, util
from types import SimpleNamespace
from typing import Any

from flce.integrations import trl_bypass, trl_sft
from flce.integrations.trl_distillation import divergence_loss
from flce.integrations.trl_head import score_tokens
from flce.integrations.trl_lazy import with_lazy_logits
from flce.lazy.patch import checked_options
from flce.options import Backend, ChunkSize, GradPrecision, MaxScratch

_RELEASES = "flce's TRL hook knows the private entries of trl 1.17 to 1.21"
_INHERITED = object()
_replaced: list[tuple[Any, str, Any]] = []  # owner, name, and what the owner had there


def patch_trl(
    *,
    max_scratch: MaxScratch = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> None:
    """Make TRL's trainers in this process take their head's loss from flce.

    The options are those of `linear_logprobs`. Calling it again replaces them.
    """
    options = checked_options(
        max_scratch=max_scratch, grad_precision=grad_precision, grad_samples=grad_samples,
        chunk_size=chunk_size, backend=backend,
    )  # fmt: skip
    unpatch_trl()
    for owner, name, replacement in _replacements(options):
        _replaced.append((owner, name, vars(owner).get(name, _INHERITED)))
        setattr(owner, name, replacement)


def unpatch_trl() -> None:
    """Undo `patch_trl`."""
    while _replaced:
        owner, name, own = _replaced.pop()
        if own is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _replacements(options: dict[str, Any]) -> list[tuple[Any, str, Any]]:
    """Check every entry first, so that an unsupported release of TRL stays unmodified."""
    try:
        metadata.version("trl")
    except metadata.PackageNotFoundError:
        raise ImportError(f"{_RELEASES}, but trl is not installed") from None
    utils, head = _find("utils", "_ChunkedLogProbFunction")
    score, divergence = (functools.partial(x, options) for x in (score_tokens, divergence_loss))
    _check_signature("_ChunkedLogProbFunction", head.forward, score)
    distillation, loss = _find("distillation_trainer", "_chunked_divergence_loss")
    _check_signature("_chunked_divergence_loss", loss, divergence)
    _, trainer = _find("base_trainer", "_BaseTrainer")
    _, sft = _find("sft_trainer", "SFTTrainer")
    _find("utils", "_use_triton")
    replacements = [
        (utils, "_ChunkedLogProbFunction", SimpleNamespace(apply=trl_bypass.tracking_calls(score))),
        (distillation, "_chunked_divergence_loss", trl_bypass.tracking_calls(divergence)),
        (trainer, "train", trl_bypass.warning_if_bypassed(trainer.train)),
        (sft, "compute_loss", trl_sft.with_known_loss(sft.compute_loss)),
        # Under the hook, this flag only drops masked tokens. SFT's three-GEMM path needs that.
        (utils, "_use_triton", lambda device: True),
    ]
    if (kernel := getattr(utils, "_fused_logprob_entropy", None)) is not None:  # it needs Triton
        _check_signature("_fused_logprob_entropy", kernel, ours := with_lazy_logits(kernel))
        replacements.append((utils, "_fused_logprob_entropy", ours))
    return replacements


def _find(module_name: str, name: str) -> tuple[Any, Any]:
    path = f"trl.trainer.{module_name}"
    if util.find_spec(path) is None or not hasattr(module := import_module(path), name):
        raise _refusal(f"has no {path}.{name}")
    return module, getattr(module, name)


def _check_signature(name: str, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    found, expected = _parameters(theirs), _parameters(ours)
    if found not in (expected, expected.removesuffix(", vocab_size=None")):  # new in 1.21
        raise _refusal(f"has {name}({found}) where flce expects ({expected})")


def _parameters(function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(str(x.replace(annotation=x.empty)) for x in parameters if x.name != "ctx")


def _refusal(reason: str) -> ImportError:
    return ImportError(f"{_RELEASES}, but trl {metadata.version('trl')} {reason}")
