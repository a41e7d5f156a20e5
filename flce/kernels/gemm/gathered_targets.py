"""K targets a token, in kernels. `linear.targets` has the same steps in PyTorch.

A token's first counted id, its lead, is the target of every other kernel. The rest only read the
softmax, and mend K elements of its gradient.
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
from flce.kernels.gemm.sort_targets import NO_KEY, id_and_place, ids_below
from flce.kernels.gemm.tiles import BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor, narrow, widen
from flce.kernels.rows.token_terms import check_labels
from flce.operands import Array, Criterion, GatheredTargets, Head, Transform
from flce.runtime.launch import PDL, WITH_ASSERTS, Launch, TokenRange, strides_of

_IDS = tl.constexpr(4 if INTERPRETED else 32)  # of a token, at once
_LED_TOKENS = tl.constexpr(64)
_DOTTED_TOKENS = tl.constexpr(64 if INTERPRETED else 1)
_DOTTED_IDS, _DOTTED_COLUMNS = tl.constexpr(4), tl.constexpr(256 if INTERPRETED else 1024)
_MENDED_ROWS = tl.constexpr(64 if INTERPRETED else 2)


@triton.jit
def _load_ids(
    targets: GatheredTargets,
    tokens: tl.tensor,
    places: tl.tensor,
    present: tl.tensor,
    count: tl.tensor,
    criterion: Criterion,
) -> tl.tuple:
    """Return where some places of some tokens lie in the arrays, which exist, and their ids."""
    at = tokens[:, None] * count + places[None, :]
    inside = present[:, None] & (places < count)[None, :]
    return at, inside, tl.load(targets.ids + at, inside, criterion.ignore_index)


@triton.jit(do_not_specialize=["token_count", "count"])
def _first_targets(
    targets: GatheredTargets,
    criterion: Criterion,
    token_count: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * _LED_TOKENS + tl.arange(0, _LED_TOKENS)
    present, first = tokens < token_count, tl.zeros((_LED_TOKENS,), tl.int32) + count
    for start in range(0, count, _IDS):
        places = start + tl.arange(0, _IDS)
        ids = _load_ids(targets, tokens, places, present, count, criterion)[2]
        counted = check_labels(ids, criterion, vocab)
        first = tl.minimum(first, tl.min(tl.where(counted, places[None, :], count), 1))
    lead = tl.load(targets.ids + tokens * count + first, first < count, criterion.ignore_index)
    tl.store(criterion.target + tokens, lead, mask=present)


def first_targets(
    targets: GatheredTargets, criterion: Criterion, tokens: TokenRange, vocab: int
) -> Launch:
    """Check every id, and fill the criterion's target."""
    return Launch(
        _first_targets, (ceil_div(tokens.most, _LED_TOKENS.value),),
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
    groups = tl.cdiv(count, _DOTTED_IDS)
    tokens = (tl.program_id(0) // groups).to(tl.int64) * _DOTTED_TOKENS + first_token
    tokens += tl.arange(0, _DOTTED_TOKENS)
    places, present = (
        tl.program_id(0) % groups * _DOTTED_IDS + tl.arange(0, _DOTTED_IDS),
        tokens < stop,
    )
    at, inside, ids = _load_ids(targets, tokens, places, present, count, criterion)
    rows = ids - first_class
    held = (ids != criterion.ignore_index) & (rows >= 0) & (rows < classes)
    products = tl.zeros((_DOTTED_TOKENS, _DOTTED_IDS, _DOTTED_COLUMNS), tl.float32)
    for first in range(0, hidden, _DOTTED_COLUMNS):
        columns = first + tl.arange(0, _DOTTED_COLUMNS)[None, None, :]
        mask = held[:, :, None] & (columns < hidden)
        inputs = load_wide(
            head.input + (tokens[:, None] + 0 * at)[:, :, None] * input_stride + columns, mask
        )
        inputs = widen(narrow(inputs, DTYPE))  # autocast's cast
        products += inputs * load_wide(
            head.weight + rows[:, :, None] * weight_stride + columns.to(tl.int64) * weight_step,
            mask,
        )
    logits = transform_logits(tl.sum(products, 2), rows, held, transform)
    logits = tempered(logits, transform, tokens, present)

    softmax += 3 * tokens
    shift, log_total = (
        load_wide(softmax, present)[:, None],
        load_wide(softmax + 1, present)[:, None],
    )
    logprobs = logits - shift - log_total
    logprobs = tl.where(logprobs > 0.0, 0.0, logprobs)  # product 1 sums in another order
    is_lead = ids == tl.load(criterion.target + tokens, mask=present, other=0)[:, None]
    logprobs = tl.where(is_lead, 0.0 - load_wide(softmax + 2, present)[:, None], logprobs)
    tl.store(targets.logprobs + at, tl.where(held, logprobs, 0.0), mask=inside)


def target_logprobs(
    targets: GatheredTargets,
    tokens: TokenRange,
    head: Head,
    first_class: int,
    transform: Transform,
    criterion: Criterion,
    softmax: Array,
) -> Launch:
    """An ignored id gets 0, as does one of another shard."""
    count, (classes, hidden) = targets.ids.shape[1], head.weight.shape
    programs = ceil_div(tokens.most, _DOTTED_TOKENS.value) * ceil_div(count, _DOTTED_IDS.value)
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
    rows = tl.program_id(0).to(tl.int64) * _MENDED_ROWS + tl.arange(0, _MENDED_ROWS)
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    lead = tl.load(criterion.target + tokens, mask=counted, other=0)[:, None]
    of_all = load_wide(grad_output + tokens, counted)[:, None]
    lse = load_wide(softmax + 3 * tokens, counted) + load_wide(softmax + 3 * tokens + 1, counted)
    keys += tokens[:, None] * count
    begin = ids_below(keys, counted, count, first_class, _IDS)
    end = ids_below(keys, counted, count, first_class + width, _IDS)
    amount, carried = tl.zeros_like(lse), tl.zeros_like(lse)
    carried_id = tl.full(lse.shape, -1, tl.int32)
    for first in range(0, tl.max(end - begin, 0), _IDS):
        ranks = begin[:, None] + first + tl.arange(0, _IDS)[None, :]
        held = ranks < end[:, None]
        ids, places = id_and_place(tl.load(keys + ranks, held, NO_KEY))
        next_ids = id_and_place(tl.load(keys + ranks + 1, ranks + 1 < end[:, None], NO_KEY))[0]
        at, columns = tokens[:, None] * count + places, ids - first_class
        own = load_wide(targets.gradient + at, held)
        own, carried_id, carried = _merge_repeats(ids, own, carried_id, carried)
        mended = held & (ids != next_ids)  # an id's last repeat knows its whole gradient
        logprobs = load_wide(targets.logprobs + at, mended)
        probability, complement = exp(logprobs), one_minus_exp(logprobs)
        right = (of_all - own) * probability - own * complement
        written = of_all * tl.where(ids == lead, -complement, probability)
        if criterion.score_factors is not None:
            factors = criterion.score_factors + 2 * tokens
            of_log = load_wide(factors + 1, counted)[:, None] * finite_exponent(logprobs)
            of_scores = probability * (load_wide(factors, counted)[:, None] + of_log)
            right, written = right + of_scores, written + of_scores
        scale = tempered(tl.full(ids.shape, 1.0, tl.float32), transform, tokens, counted)
        if transform.scale is not None:
            scale *= transform.scale
        logits = untempered(logprobs + lse[:, None], transform, tokens, counted)
        scale = through_softcap(scale, logits, transform)
        elements = exps_at(exps, pitch, columns // BLOCK_N, rows[:, None], columns % BLOCK_N)
        # `rounding` holds what the old element lost, and gets the new one's loss instead.
        undone = load_wide(elements, mended) - written * scale
        tl.debug_barrier()  # threads that share an element must all read it first
        lost = store_narrow(elements, right * scale, mended)
        amount += tl.sum(tl.where(mended, undone + lost, 0.0), 1)
    if rounding is not None:
        tl.atomic_add(rounding + rows, amount, mask=counted, sem="relaxed")


def scatter_gradients(
    chunk: Chunk,
    targets: GatheredTargets,
    keys: Array,  # from `sort_targets`
    softmax: Array,
    grad_output: Array,  # (N,): the sum of each token's `targets.gradient`
    transform: Transform,
    criterion: Criterion,
    exps: Array,  # the logit gradient, as if all of grad_output were the lead's
    classes: range,  # of the whole vocabulary
    rounding: Array | None,
) -> Launch:
    return Launch(
        _scatter_gradients, (ceil_div(chunk.size, _MENDED_ROWS.value),),
        *chunk, targets, keys, targets.ids.shape[1], softmax, grad_output, transform, criterion,
        Exps.of(exps), tile_pitch(exps), classes.start, len(classes), rounding, **PDL,
    )  # fmt: skip
