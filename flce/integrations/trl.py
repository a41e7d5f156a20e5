"""Replace the private loss functions of TRL's trainers, which bypass a patched model's loss."""

import inspect
from collections.abc import Callable
from importlib import import_module, metadata, util
from types import SimpleNamespace
from typing import Any

from flce.integrations import trl_bypass, trl_sft
from flce.integrations.trl_distillation import divergence_loss
from flce.integrations.trl_head import score_tokens

_RELEASES = "flce's TRL hook knows the private entries of trl 1.17 to 1.21"
_INHERITED = object()
_replaced: list[tuple[Any, str, Any]] = []  # owner, name, and what the owner had there


def patch_trl() -> None:
    """Make TRL's trainers in this process take their head's loss from flce."""
    if _replaced:
        return
    for owner, name, replacement in _replacements():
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


def _replacements() -> list[tuple[Any, str, Any]]:
    """Check every entry first, so that an unsupported release of TRL stays unmodified."""
    try:
        metadata.version("trl")
    except metadata.PackageNotFoundError:
        raise ImportError(f"{_RELEASES}, but trl is not installed") from None
    utils, head = _find("utils", "_ChunkedLogProbFunction")
    _check_signature("_ChunkedLogProbFunction", head.forward, score_tokens)
    distillation, loss = _find("distillation_trainer", "_chunked_divergence_loss")
    _check_signature("_chunked_divergence_loss", loss, divergence_loss)
    _, trainer = _find("base_trainer", "_BaseTrainer")
    _, sft = _find("sft_trainer", "SFTTrainer")
    _find("utils", "_use_triton")
    return [
        (
            utils,
            "_ChunkedLogProbFunction",
            SimpleNamespace(apply=trl_bypass.tracking_calls(score_tokens)),
        ),
        (distillation, "_chunked_divergence_loss", trl_bypass.tracking_calls(divergence_loss)),
        (trainer, "train", trl_bypass.warning_if_bypassed(trainer.train)),
        (sft, "compute_loss", trl_sft.with_known_loss(sft.compute_loss)),
        # Under the hook, this flag only drops masked tokens. SFT's three-GEMM path needs that.
        (utils, "_use_triton", lambda device: True),
    ]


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
