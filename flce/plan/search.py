"""Find the quickest phases that fit some bytes of scratch.

wgrad is the first to write dW. So a phase that leaves the last classes to later phases can keep its
buffers in their rows. The later phases recompute the logits, each in the rows that are still free.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flce.backends.base import MOST_ROUNDINGS, HeadBackend
from flce.integers import ceil_div, even_size, round_up
from flce.runtime.passes import NOTHING, Phase, WgradSlice
from flce.runtime.workspace import aligned_bytes, buffers_of, fullest_packing

Phases = list[Phase]
_MOST_TOKENS = 16384
_MOST_SLICES = 64  # of a phase over the whole vocabulary; more would drown in launches
_MOST_RECOMPUTED_LOGITS = 2**27  # a larger block is no quicker
_WORTH_A_PHASE = 0.97
_SHORT_CHAIN = 32  # phases; a huge vocabulary would take thousands of single slices


class Search:
    """With `quick`, it only tries what might be leanest, to learn whether anything fits."""

    def __init__(self, backend: HeadBackend, spare_bytes: int, quick: bool = False) -> None:
        self.backend, self.spare_bytes, self.quick = backend, spare_bytes, quick
        self.tokens, hidden, self.vocab = backend.tokens, backend.hidden, backend.classes
        self.has_wgrad = backend.wants_weight or backend.wants_bias
        has_free_rows = backend.wants_weight and backend.shares_memory
        self.row_bytes = hidden * backend.weight_dtype.itemsize * has_free_rows
        # All ranks run one plan, so it has only the rows of dW that each of them has.
        self.shared_classes = backend.options.smallest_shard or self.vocab
        self.least_width = min(
            self.vocab, round_up(ceil_div(self.vocab, _MOST_SLICES), backend.class_multiple)
        )

    def quickest(self, choices: Iterable[Phases]) -> Phases | None:
        if self.quick:
            return next(iter(choices), None)
        return min(choices, key=lambda phases: sum(map(self.seconds, phases)), default=None)

    @functools.cached_property
    def seconds(self) -> Callable[[Phase], float]:
        return functools.cache(self.backend.seconds)

    @functools.cached_property
    def token_choices(self) -> list[int]:
        backend, total = self.backend, self.tokens
        if fixed := backend.given_chunk:
            return [fixed]
        narrow = ceil_div(total, MOST_ROUNDINGS)
        sizes = [narrow] + [
            backend.least_tokens << power for power in range(1 if self.quick else 12)
        ]
        sizes += [] if self.quick else [768, 1536, 3072, *backend.good_chunks()]
        return sorted({self._even(x) for x in sizes if x <= max(_MOST_TOKENS, narrow)})

    def _even(self, tokens: int) -> int:
        multiple = (
            self.backend.token_multiple if tokens < 256 else max(64, self.backend.token_multiple)
        )
        if tokens <= self.backend.least_tokens:
            multiple = self.backend.least_tokens
        return min(self.tokens, even_size(self.tokens, tokens, multiple))

    def bytes_over_budget(self, phase: Phase) -> float:
        limit = self.spare_bytes - self.backend.temporary_bytes(phase)
        if limit < 0:
            return math.inf
        sizes = self._sizes(phase._replace(free_bytes=NOTHING))
        return sum(sizes) - fullest_packing(sizes, limit)[0]

    @functools.cached_property
    def _sizes(self) -> Callable[[Phase], list[int]]:
        scratch = self.backend.scratch
        return functools.cache(lambda phase: [x.padded_bytes for x in buffers_of(scratch(phase))])

    @functools.cached_property
    def quickest_wgrad_width(self) -> Callable[[int], int]:
        """From the most classes that a slice of wgrad over a saved E may have, to the best."""
        backend, tokens = self.backend, self.tokens

        @functools.cache
        def seconds_a_class(width: int) -> float:
            one = range(width)
            phase = Phase("wgrad", tokens, 0, one, one, saved_at=0, slices=(WgradSlice(one),))
            return backend.seconds(phase) / width

        return functools.cache(lambda x: x and min(backend.widths_near(x), key=seconds_a_class))

    def fits(self, phase: Phase) -> bool:
        return self.bytes_over_budget(phase) <= len(phase.free_bytes)

    def free_from(self, first_class: int) -> range:
        return aligned_bytes(first_class * self.row_bytes, self.shared_classes * self.row_bytes)

    def with_wgrad(self, phase: Phase, wgrad_classes: range) -> Phase:
        """Return the phase with wgrad for these classes, and the rows after them free."""
        backend, sums = self.backend, None
        if wgrad_classes and backend.wants_weight:
            sums = backend.accumulator_dtype(backend.weight_dtype, backend.chunks(phase))
        sums = None if sums == backend.weight_dtype else sums
        return phase._replace(
            wgrad_classes=wgrad_classes,
            accumulator=sums,
            free_bytes=self.free_from(wgrad_classes.stop),
        )

    def _most(self, least: int, most: int, phase_for: Callable[[int], Phase]) -> int | None:
        """Return the largest number of classes, in multiples, for which a phase fits."""
        numbers = range(least, most + self.backend.class_multiple, self.backend.class_multiple)
        if not self.fits(phase_for(min(least, most))):
            return None
        fitting = bisect.bisect(
            numbers, False, lo=1, key=lambda number: not self.fits(phase_for(min(number, most)))
        )
        return min(numbers[fitting - 1], most)

    def _widest(self, least: int, most: int, phase_for: Callable[[int], Phase]) -> Iterator[Phase]:
        if (widest := self._most(least, most, phase_for)) is not None:
            yield from (
                phase_for(x) for x in self.backend.widths_near(widest) if x >= min(least, most)
            )

    def _shapes(self, kind: Any, with_dgrad: bool) -> Iterator[Phase]:
        choices = self.token_choices
        for tokens in self.backend.softmax_chunks(choices) if kind == "softmax" else choices:
            phase = Phase(kind, tokens, self.vocab, range(self.vocab), with_dgrad=with_dgrad)
            yield from self.backend.variants(phase)

    def loss_only(self) -> Iterator[Phases]:
        """Yield ways to make the loss alone. The pass may have no dW for them to use."""
        least = self.least_width if self.backend.can_slice(False) else self.vocab
        for shape in self._shapes("softmax", False):
            phases = self._widest(least, self.vocab, functools.partial(_with_width, shape))
            yield from ([phase] for phase in phases)

    def with_softmax(self, with_dgrad: bool) -> Iterator[Phases]:
        """Yield ways to make the loss and every gradient."""
        for shape in self._shapes("softmax", with_dgrad):
            yield from self._completed(self._softmax_phases(shape))

    def _softmax_phases(self, shape: Phase) -> Iterator[Phase]:
        def with_last_slice(width: int) -> Phase:
            return self.with_wgrad(shape._replace(width=width), range(width))

        def without_wgrad(width: int) -> Phase:
            return self.with_wgrad(shape._replace(width=width), range(0))

        if self.backend.can_slice(shape.with_dgrad):
            yield from self._widest(self.least_width, self.vocab, without_wgrad)
            if self.has_wgrad:
                yield from self._widest(self.least_width, self.vocab, with_last_slice)
        yield from self._with_most_wgrad(shape)

    def _with_most_wgrad(self, shape: Phase) -> Iterator[Phase]:
        most = self.vocab * self.has_wgrad
        wgrad_classes = self._most(0, most, lambda count: self.with_wgrad(shape, range(count)))
        if wgrad_classes is not None:
            yield self.with_wgrad(shape, range(wgrad_classes))

    def recomputed(self, with_dgrad: bool) -> Iterator[Phases]:
        """Yield ways to make every gradient from a known softmax."""
        if not with_dgrad:
            if (phases := self.class_phases(0)) is not None:
                yield phases
            return
        for shape in self._shapes("recompute", True):
            yield from self._completed(self._recompute_phases(shape))

    def after_the_loss(self, with_dgrad: bool) -> Iterator[Phases]:
        """Yield ways to make the loss alone, and then every gradient."""
        if loss := self.quickest(self.loss_only()):
            yield from (loss + phases for phases in self.recomputed(with_dgrad))

    def _recompute_phases(self, shape: Phase) -> Iterator[Phase]:
        def with_all_wgrad(width: int) -> Phase:
            return self.with_wgrad(shape._replace(width=width), range(self.vocab * self.has_wgrad))

        most = self._most_recomputed(shape.tokens, self.vocab)
        yield from self._widest(self.least_width, max(most, self.least_width), with_all_wgrad)
        width = self.least_width
        while self.has_wgrad and width <= max(most, self.least_width):
            shapes = [shape._replace(width=x) for x in self.backend.widths_near(width)]
            shapes = [x for x in shapes if x.width >= self.least_width]
            yield from self._with_most_wgrad(min(shapes, key=self.seconds))
            width *= 2

    def _most_recomputed(self, tokens: int, classes: int) -> int:
        return min(
            classes, round_up(_MOST_RECOMPUTED_LOGITS // tokens, self.backend.class_multiple)
        )

    def _completed(self, firsts: Iterable[Phase]) -> Iterator[Phases]:
        for first in firsts:
            if (others := self.class_phases(first.wgrad_classes.stop)) is not None:
                yield [first, *others]

    def class_phases(self, first_class: int) -> Phases | None:
        """Return recompute phases for the wgrad of the classes from this one on."""
        if first_class == self.vocab or not self.has_wgrad:
            return []
        return [
            clipped(phase, first_class, self.vocab)
            for phase in self._chain
            if phase.classes.stop > first_class
        ] or None

    @functools.cached_property
    def _chain(self) -> Phases:
        """Plan them from the last class back, since each uses the rows of those that follow it."""
        chain: Phases = []
        stop = self.vocab
        while stop:
            choices = [x for tokens in self.token_choices for x in self._ending_at(stop, tokens)]
            if not choices:
                return []
            best = min(choices, key=lambda phase: self.seconds(phase) / len(phase.classes))
            if best.accumulator and len(chain) >= _SHORT_CHAIN:
                best = self._in_several_slices(best)
            if chain and chain[0].accumulator is None:
                classes = range(best.classes.start, chain[0].classes.stop)
                longer = chain[0]._replace(classes=classes, wgrad_classes=classes)
                added = self.seconds(longer) - self.seconds(chain[0])
                if _WORTH_A_PHASE * added <= self.seconds(best):
                    best = longer
                    del chain[0]
            chain.insert(0, best)
            stop = best.classes.start
        return chain

    def _in_several_slices(self, phase: Phase) -> Phase:
        """Halve a phase's one slice, and give the bytes that this frees to its accumulator."""
        stop, multiple = phase.classes.stop, self.backend.class_multiple
        end, width = round_up(stop, multiple), round_up(ceil_div(phase.width, 2), multiple)

        def phase_for(count: int) -> Phase:
            classes = range(end - count, stop)
            return phase._replace(width=width, classes=classes, wgrad_classes=classes)

        count = self._most(least := end - phase.classes.start, end, phase_for)
        return phase if count is None or count == least else phase_for(count)

    def _ending_at(self, stop: int, tokens: int) -> Iterator[Phase]:
        end = round_up(stop, self.backend.class_multiple)

        def phase_for(width: int) -> Phase:
            phase = self.with_wgrad(Phase("recompute", tokens, width, range(0)), range(stop))
            # Go on until the free rows have doubled. With an accumulator, take one slice.
            wanted = width if phase.accumulator else max(width, self.vocab - stop)
            classes = range(max(0, end - round_up(wanted, width)), stop)
            return phase._replace(classes=classes, wgrad_classes=classes)

        yield from self._widest(
            self.backend.class_multiple, self._most_recomputed(tokens, end), phase_for
        )


def _with_width(phase: Phase, width: int) -> Phase:
    return phase._replace(width=width)


def clipped(phase: Phase, first_class: int, vocab: int) -> Phase:
    """Return the phase for only the classes from `first_class` up to `vocab`."""
    classes, wgrad_classes = (
        range(max(whole.start, first_class), min(whole.stop, vocab))
        for whole in (phase.classes, phase.wgrad_classes)
    )
    width = max(1, min(phase.width, len(classes)))
    return phase._replace(classes=classes, wgrad_classes=wgrad_classes, width=width)
