"""`grad_precision="fp8"`: which calls it serves, where it pays, and what its stage takes."""

from collections.abc import Iterator

import torch

from flce.integers import ceil_div, round_up
from flce.plan.chunks import given_tokens
from flce.plan.costs import BYTES_A_SECOND
from flce.plan.fused import FusedCosts
from flce.plan.passes import Pass
from flce.plan.results import Shapes
from flce.plan.stages import Stage
from flce.plan.tiled import MOST_ROUNDED_SMOOTHING
from flce.plan.tiles import (
    FP8_DEPTH,
    FP8_MOST_TOKENS,
    FP8_ROW_GROUPS,
    LARGE_TERMS,
    SUMMED_ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
)

_FLOAT, _E4M3 = torch.float32, torch.float8_e4m3fn
_LEAST_HIDDEN = 1025  # under it, narrowing E takes most of what the products save
_SHARE_OF_BFLOAT16_TIME = 0.55
_LARGE_TERM_BYTES = 24  # that a token's large terms move in one product, for each of H
_SORT_BYTES_A_SLOT, _SORT_BYTES = 24, 2**20  # bounds on what PyTorch's sort allocates


def refusal(cause: str) -> ValueError:
    return ValueError(f"grad_precision='fp8' cannot serve this call: {cause}")


def refuse_unserved(step: Pass, stores: bool) -> None:
    """`stores`: forward makes the gradients."""
    options = step.options
    if step.route != "fused":
        raise refusal(f"it needs the fused route, and {step.reason}")
    if options.label_smoothing > MOST_ROUNDED_SMOOTHING:
        raise refusal(f"label_smoothing is over {MOST_ROUNDED_SMOOTHING}")
    if options.least_scratch or options.least_memory:
        option = "max_scratch='least'" if options.least_scratch else "chunk_size='auto'"
        raise refusal(f"it takes more memory than the default, which contradicts {option}")
    if (options.chunk_size or 0) > FP8_MOST_TOKENS:
        raise refusal(f"a chunk_size over {FP8_MOST_TOKENS} would lose accuracy")
    if options.objective and step.row_tokens > FP8_MOST_TOKENS:
        raise refusal(f"a row of over {FP8_MOST_TOKENS} tokens would lose accuracy")
    if not stores:
        cause = "recompute=True" if options.recompute else "each token has its own grad_output"
        if options.scores:
            cause += " (as in linear_logprobs, and in linear_objective under a compiler)"
        raise refusal(f"it needs the gradients made in forward, and {cause}")


def paying_stages(step: Pass, usual: Stage) -> Iterator[Stage]:
    """Yield the stages that should be quicker than the usual one, from the quickest down."""
    costs = Fp8Costs(step)
    total, hidden, _ = sizes = costs.sizes
    if hidden < _LEAST_HIDDEN or step.options.has_picks:
        return
    # Each chunk rounds dW twice, so there are half as many.
    count = max(ceil_div(costs.chunks(usual), 2), ceil_div(total, FP8_MOST_TOKENS))
    tokens, seconds = given_tokens(sizes, step.options), FusedCosts(step).seconds(usual)
    choices = [tokens] if tokens else [_even(total, count * each) for each in (1, 2, 4, 8)]
    near = ([x for x in costs.softmax_chunks([each]) if x <= FP8_MOST_TOKENS] for each in choices)
    for tokens in dict.fromkeys(map(max, near)):
        stage = costs.quickest(usual._replace(tokens=tokens, in_fp8=True))
        if is_quicker(costs.seconds(stage), seconds):
            yield stage


def is_quicker(seconds: float, usual_seconds: float) -> bool:
    return seconds < 0.98 * usual_seconds


def _even(tokens: int, chunks: int) -> int:
    return min(tokens, round_up(ceil_div(tokens, chunks), TILE_COLUMNS))


class Fp8Costs(FusedCosts):
    """Of a "softmax" stage that holds the whole vocabulary."""

    def buffers(self, stage: Stage) -> Shapes:
        rows, (_, hidden, classes) = round_up(stage.tokens, TILE_ROWS), self.sizes
        padded, slots = round_up(classes, FP8_DEPTH), rows * LARGE_TERMS
        shapes: Shapes = {
            "large_classes": ((rows, LARGE_TERMS), torch.int32),
            "large_terms": ((rows, LARGE_TERMS), _FLOAT),
            "tail_limit": ((rows,), _FLOAT),
            "tail_sum": ((rows,), _FLOAT),
            "column_ranges": ((FP8_ROW_GROUPS, 3, hidden), _FLOAT),
        }
        if stage.with_input:
            shapes["narrow_weight"] = ((hidden, padded), _E4M3)
            shapes["weight_centring"] = ((2, hidden), _FLOAT)
        if self.trains_weight:
            shapes |= {
                "narrow_rows": ((hidden, rows), _E4M3),
                "row_centring": ((2, hidden), _FLOAT),
                "class_tail_unit": ((), _FLOAT),
                "class_tail_sums": ((padded,), _FLOAT),
                "sorted_classes": ((slots,), torch.int32),
                "sorted_places": ((slots,), torch.int64),
            }
        if self.trains_bias:  # its sums come first, while the tiles' statistics are alive
            shapes["column_sums"] = ((ceil_div(rows, SUMMED_ROWS) * classes,), _FLOAT)
        return super().buffers(stage) | shapes

    def temporary_bytes(self, stage: Stage) -> int:
        slots = round_up(stage.tokens, TILE_ROWS) * LARGE_TERMS
        return self.trains_weight * (_SORT_BYTES + _SORT_BYTES_A_SLOT * slots)

    def launches(self, stage: Stage) -> int:
        a_chunk = 2 + stage.with_input + 4 * self.trains_weight
        return super().launches(stage) + 2 * stage.with_input + self.chunks(stage) * a_chunk

    def gpu_seconds(self, stage: Stage) -> float:
        tokens, hidden, classes = self.sizes
        products = stage.with_input + self.trains_weight
        moved = tokens * (classes * (2 + products) + products * _LARGE_TERM_BYTES * hidden)
        moved += stage.with_input * 5 * classes * hidden
        return super().gpu_seconds(stage) + moved / BYTES_A_SECOND

    def _products_1_2(self, stage: Stage, classes: int) -> float:
        both = super()._products_1_2(stage, classes)
        first = super()._products_1_2(stage._replace(with_input=False), classes)
        return first + _SHARE_OF_BFLOAT16_TIME * (both - first)

    def _product_3(self, stage: Stage, classes: int) -> float:
        return _SHARE_OF_BFLOAT16_TIME * super()._product_3(stage, classes)
