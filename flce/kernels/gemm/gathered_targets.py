"""Log-probabilities and gradients of K gathered targets a token.

Every other kernel sees one target: the token's first counted id. These kernels get all K
log-probabilities from the finished softmax, and scatter their gradients into the logit gradient.
`backends.portable.gathered_targets` has the same steps in PyTorch.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import (
    exp,
    finite_exponent,
    load_wide,
    one_minus_exp,
    store_narrow,
    tempered,
    through_softcap,
    transform_logits,
    untempered,
)
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.sort_targets import NO_KEY, id_and_position, ids_below
from flce.kernels.gemm.tiles import BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor, narrow, widen
from flce.kernels.rows.token_terms import check_labels
from flce.operands import Array, Criterion, GatheredTargets, Head, Transform
from flce.runtime.launch import PDL, WITH_ASSERTS, Launch, TokenRange, strides_of

_IDS = tl.constexpr(4 if INTERPRETED else 32)  # the ids of one token that a block holds
_FIRST_TOKENS = tl.constexpr(64)
_DOT_TOKENS = tl.constexpr(64 if INTERPRETED else 1)
_DOT_IDS, _DOT_COLUMNS = tl.constexpr(4), tl.constexpr(256 if INTERPRETED else 1024)
_SCATTER_ROWS = tl.constexpr(64 if INTERPRETED else 2)


@triton.jit
def _load_ids(
    targets: GatheredTargets,
    tokens: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    count: tl.tensor,
    criterion: Criterion,
) -> tl.tuple:
    """Return the offsets, the mask and the ids of a block of the (N, K) arrays."""
    at = tokens[:, None] * count + positions[None, :]
    inside = present[:, None] & (positions < count)[None, :]
    return at, inside, tl.load(targets.ids + at, inside, criterion.ignore_index)


@triton.jit(do_not_specialize=["token_count", "count"])
def _first_targets(
    targets: GatheredTargets,
    criterion: Criterion,
    token_count: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * _FIRST_TOKENS + tl.arange(0, _FIRST_TOKENS)
    present, first = tokens < token_count, tl.zeros((_FIRST_TOKENS,), tl.int32) + count
    for start in range(0, count, _IDS):
        positions = start + tl.arange(0, _IDS)
        ids = _load_ids(targets, tokens, positions, present, count, criterion)[2]
        counted = check_labels(ids, criterion, vocab)
        first = tl.minimum(first, tl.min(tl.where(counted, positions[None, :], count), 1))
    first_id = tl.load(targets.ids + tokens * count + first, first < count, criterion.ignore_index)
    tl.store(criterion.target + tokens, first_id, mask=present)


def first_targets(
    targets: GatheredTargets, criterion: Criterion, tokens: TokenRange, vocab: int
) -> Launch:
    """Validate every id, and write each token's first counted id to `criterion.target`."""
    return Launch(
        _first_targets, (ceil_div(tokens.most, _FIRST_TOKENS.value),),
        targets, criterion, tokens.stop, targets.ids.shape[1], vocab, **WITH_ASSERTS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_token", "stop", "count", "first_class", "classes"])
def _target_logprobs(
    targets: GatheredTargets,
    first_token: tl.tensor,
    stop: tl.tensor,
    count: tl.tensor,
    head: Head,
    input_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    hidden: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    softmax: tl.tensor,
) -> None:
    weight: tl.tensor = head.weight
    DTYPE: tl.constexpr = weight.dtype.element_ty
    groups = tl.cdiv(count, _DOT_IDS)
    tokens = (tl.program_id(0) // groups).to(tl.int64) * _DOT_TOKENS + first_token
    tokens += tl.arange(0, _DOT_TOKENS)
    positions, present = (
        tl.program_id(0) % groups * _DOT_IDS + tl.arange(0, _DOT_IDS),
        tokens < stop,
    )
    at, inside, ids = _load_ids(targets, tokens, positions, present, count, criterion)
    rows = ids - first_class
    in_shard = (ids != criterion.ignore_index) & (rows >= 0) & (rows < classes)
    acc = tl.zeros((_DOT_TOKENS, _DOT_IDS, _DOT_COLUMNS), tl.float32)
    for first in range(0, hidden, _DOT_COLUMNS):
        columns = first + tl.arange(0, _DOT_COLUMNS)[None, None, :]
        mask = in_shard[:, :, None] & (columns < hidden)
        inputs = load_wide(
            head.input + (tokens[:, None] + 0 * at)[:, :, None] * input_stride + columns, mask
        )
        inputs = widen(narrow(inputs, DTYPE))  # autocast's cast
        acc += inputs * load_wide(
            head.weight + rows[:, :, None] * weight_stride + columns.to(tl.int64) * weight_step,
            mask,
        )
    logits = transform_logits(tl.sum(acc, 2), rows, in_shard, transform)
    logits = tempered(logits, transform, tokens, present)

    softmax += 3 * tokens
    shift, log_total = (
        load_wide(softmax, present)[:, None],
        load_wide(softmax + 1, present)[:, None],
    )
    logprobs = logits - shift - log_total
    # The logits GEMM sums in another order, so rounding can give a result above 0.
    logprobs = tl.where(logprobs > 0.0, 0.0, logprobs)
    is_first = ids == tl.load(criterion.target + tokens, mask=present, other=0)[:, None]
    logprobs = tl.where(is_first, 0.0 - load_wide(softmax + 2, present)[:, None], logprobs)
    tl.store(targets.logprobs + at, tl.where(in_shard, logprobs, 0.0), mask=inside)


def target_logprobs(
    targets: GatheredTargets,
    tokens: TokenRange,
    head: Head,
    first_class: int,
    transform: Transform,
    criterion: Criterion,
    softmax: Array,
) -> Launch:
    """Fill `targets.logprobs`. An ignored id gets 0, as does an id in another shard."""
    count, (classes, hidden) = targets.ids.shape[1], head.weight.shape
    programs = ceil_div(tokens.most, _DOT_TOKENS.value) * ceil_div(count, _DOT_IDS.value)
    return Launch(
        _target_logprobs, (programs,),
        targets, tokens.start, tokens.stop, count, head, head.input.stride(0),
        *strides_of(head.weight), hidden, first_class, classes, transform, criterion, softmax,
    )  # fmt: skip


@triton.jit
def _merge_repeats(
    ids: tl.tensor, gradient: tl.tensor, carried_id: tl.tensor, carried: tl.tensor
) -> tl.tuple:
    """Return the summed gradient of each id in a block of sorted ones, then the next carry.

    The carry is a block's last id and its sum so far, since repeats may go on in the next block.
    """
    total = tl.sum(tl.where(ids[:, :, None] == ids[:, None, :], gradient[:, None, :], 0.0), 2)
    total += tl.where(ids == carried_id[:, None], carried[:, None], 0.0)
    is_last = (tl.arange(0, _IDS) == _IDS - 1)[None, :]
    return total, tl.max(ids, 1), tl.sum(tl.where(is_last, total, 0.0), 1)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "count", "pitch", "first_class", "width"])
def _scatter_gradients(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    targets: GatheredTargets,
    keys: tl.tensor,
    count: tl.tensor,
    softmax: tl.tensor,
    grad_output: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    exps: Exps,
    pitch: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    rounding: "tl.tensor | None",
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * _SCATTER_ROWS + tl.arange(0, _SCATTER_ROWS)
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    first_id = tl.load(criterion.target + tokens, mask=counted, other=0)[:, None]
    token_grad = load_wide(grad_output + tokens, counted)[:, None]
    lse = load_wide(softmax + 3 * tokens, counted) + load_wide(softmax + 3 * tokens + 1, counted)
    keys += tokens[:, None] * count
    begin = ids_below(keys, counted, count, first_class, _IDS)
    end = ids_below(keys, counted, count, first_class + width, _IDS)
    row_residual, carried = tl.zeros_like(lse), tl.zeros_like(lse)
    carried_id = tl.full(lse.shape, -1, tl.int32)
    for first in range(0, tl.max(end - begin, 0), _IDS):
        ranks = begin[:, None] + first + tl.arange(0, _IDS)[None, :]
        in_slice = ranks < end[:, None]
        ids, positions = id_and_position(tl.load(keys + ranks, in_slice, NO_KEY))
        next_ids = id_and_position(tl.load(keys + ranks + 1, ranks + 1 < end[:, None], NO_KEY))[0]
        at, columns = tokens[:, None] * count + positions, ids - first_class
        id_grad = load_wide(targets.gradient + at, in_slice)
        id_grad, carried_id, carried = _merge_repeats(ids, id_grad, carried_id, carried)
        is_last = in_slice & (ids != next_ids)  # only an id's last repeat has its whole sum
        logprobs = load_wide(targets.logprobs + at, is_last)
        probability, complement = exp(logprobs), one_minus_exp(logprobs)
        new_grad = (token_grad - id_grad) * probability - id_grad * complement
        old_grad = token_grad * tl.where(ids == first_id, -complement, probability)
        if criterion.score_factors is not None:
            factors = criterion.score_factors + 2 * tokens
            log_term = load_wide(factors + 1, counted)[:, None] * finite_exponent(logprobs)
            score_grad = probability * (load_wide(factors, counted)[:, None] + log_term)
            new_grad, old_grad = new_grad + score_grad, old_grad + score_grad
        scale = tempered(tl.full(ids.shape, 1.0, tl.float32), transform, tokens, counted)
        if transform.scale is not None:
            scale *= transform.scale
        logits = untempered(logprobs + lse[:, None], transform, tokens, counted)
        scale = through_softcap(scale, logits, transform)
        elements = exps_at(exps, pitch, columns // BLOCK_N, rows[:, None], columns % BLOCK_N)
        # `rounding` includes the old element's residual. Replace that with the new one's.
        undo_old = load_wide(elements, is_last) - old_grad * scale
        tl.debug_barrier()  # threads that share an element must all read it first
        residual = store_narrow(elements, new_grad * scale, is_last)
        row_residual += tl.sum(tl.where(is_last, undo_old + residual, 0.0), 1)
    if rounding is not None:
        tl.atomic_add(rounding + rows, row_residual, mask=counted, sem="relaxed")


def scatter_gradients(
    chunk: Chunk,
    targets: GatheredTargets,
    keys: Array,  # from `sort_targets`
    softmax: Array,
    grad_output: Array,  # (N,): the sum of each token's `targets.gradient`
    transform: Transform,
    criterion: Criterion,
    exps: Array,  # the logit gradient, as if all of grad_output belonged to the first target
    classes: range,  # of the whole vocabulary
    rounding: Array | None,
) -> Launch:
    """Overwrite the gathered targets' elements in a slice of the logit gradient."""
    return Launch(
        _scatter_gradients, (ceil_div(chunk.size, _SCATTER_ROWS.value),),
        *chunk, targets, keys, targets.ids.shape[1], softmax, grad_output, transform, criterion,
        Exps.of(exps), tile_pitch(exps), classes.start, len(classes), rounding, **PDL,
    )  # fmt: skip
