"""Turn each token's samples and its upstream gradients into its sparse logit gradient."""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import finite_exponent, load_wide, through_softcap, untempered
from flce.kernels.interpreter import INTERPRETED
from flce.kernels.rows.token_terms import gradient_factors, load_softmax
from flce.operands import Array, Criterion, SparseGradient, Transform
from flce.runtime.launch import TOKENS, Launch, token_stride

_SLOTS = 8192 if INTERPRETED else 512  # of a program


@triton.jit
def _terms(
    slots: tl.tensor,  # (tokens, any number): pointers to their classes
    used: tl.tensor,
    tokens: tl.tensor,
    counted: tl.tensor,
    factors: tl.tuple,
    transform: Transform,
    LIST_ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    shift, log_total, p_coeff, log_coeff, _target_grad, _uniform = factors
    terms = load_wide(slots + SLOTS, used)
    if LIST_ROWS > 2:
        logprobs = finite_exponent(load_wide(slots + 2 * SLOTS, used))
        terms *= p_coeff[:, None] + log_coeff[:, None] * logprobs
        logits = untempered(logprobs + (shift + log_total)[:, None], transform, tokens, counted)
        terms = through_softcap(terms, logits, transform)
    else:
        terms *= p_coeff[:, None]
    return tl.where(used, terms, 0.0)


@triton.jit(do_not_specialize=["token_count", "rows", "k_targets", "grad_output_stride"])
def _sparse_gradient(
    samples: tl.tensor,
    token_count: tl.tensor,
    rows: tl.tensor,
    k_targets: tl.tensor,
    softmax: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    out: SparseGradient,
    LIST_ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    SLOTS: tl.constexpr = 1 + SAMPLES
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    labels = tl.load(criterion.target + tokens, tokens < token_count, criterion.ignore_index)
    counted, written = labels != criterion.ignore_index, (tokens < rows)[:, None]
    grad_output += tokens * grad_output_stride
    factors = gradient_factors(
        softmax, grad_output, tokens, labels, counted, counted, vocab, criterion, transform
    )
    first = (samples + tokens * (LIST_ROWS * SLOTS))[:, None]
    points = 1 + tl.arange(0, SAMPLES)[None, :]
    at = tokens[:, None] * (SLOTS + k_targets)

    classes = tl.load(first + points, counted[:, None], -1.0).to(tl.int32)
    terms = _terms(
        first + points, classes >= 0, tokens, counted, factors, transform, LIST_ROWS, SLOTS
    )
    tl.store(out.classes + at + k_targets + points, classes, written)
    tl.store(out.terms + at + k_targets + points, terms, written)
    count = 1 + k_targets + tl.max(tl.where(terms != 0.0, points, 0), 1)
    tl.store(out.counts + tokens, tl.where(counted, count, 0), tokens < rows)

    target = tl.load(first, counted[:, None], -1.0).to(tl.int32)
    term = _terms(first, target >= 0, tokens, counted, factors, transform, LIST_ROWS, SLOTS)
    shift, log_total, nll = load_softmax(softmax, tokens, counted)
    logit = untempered(shift + (log_total - nll), transform, tokens, counted)
    exact = through_softcap(factors[4], logit, transform)[:, None]
    tl.store(out.classes + at, target, written)
    tl.store(
        out.terms + at, tl.where((target >= 0) & (k_targets == 0), term + exact, term), written
    )
    if out.uniform is not None:
        tl.store(out.uniform + tokens, factors[5], tokens < rows)


def sparse_gradient(
    samples: Array,
    softmax: Array,
    grad_output: Array,
    vocab: int,
    transform: Transform,
    criterion: Criterion,
    out: SparseGradient,
) -> Launch:
    """Fill every slot but those of K targets. The rows past N get no terms."""
    rows, list_rows, slots = samples.shape
    block = ceil_div(_SLOTS, slots - 1)
    return Launch(
        _sparse_gradient, (ceil_div(rows, block),), samples, TOKENS, rows,
        out.terms.shape[1] - slots, softmax, grad_output, token_stride(grad_output), vocab,
        transform, criterion, out, LIST_ROWS=list_rows, SAMPLES=slots - 1, BLOCK_TOKENS=block,
    )  # fmt: skip
