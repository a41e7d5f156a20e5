"""Find the quickest stages that fit some bytes of scratch.

dW is unwritten until product 3, so a stage that leaves its last classes to later stages has their
rows for its buffers. Those later stages make the logits again, each in what is left.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator

from flce.integers import ceil_div, round_up
from flce.plan import chunks
from flce.plan.buffers import BUFFER_ALIGNMENT
from flce.plan.costs import Costs
from flce.plan.placement import fullest_packing, padded_sizes
from flce.plan.stages import NO_ROOM, Kind, Stage

Stages = list[Stage]
_MOST_TOKENS = 16384
_MOST_SLICES = 64  # of a stage over the whole vocabulary; more would drown in launches
_MOST_SWEPT_LOGITS = 2**27  # a larger block is no quicker
_WORTH_A_STAGE = 0.97
_SHORT_CHAIN = 32  # sweeps; a huge vocabulary would take thousands of single slices


class Search:
    """With `quick`, it only tries what might be leanest, to learn whether anything fits."""

    def __init__(self, costs: Costs, spare_bytes: int, quick: bool = False) -> None:
        self.costs, self.spare_bytes, self.quick = costs, spare_bytes, quick
        self.tokens, hidden, self.vocab = costs.sizes
        self.trains = costs.trains_weight or costs.trains_bias
        has_room = costs.trains_weight and costs.step.route != "compile"
        self.row_bytes = hidden * costs.weight_dtype.itemsize * has_room
        # All ranks run one plan, so it has only the room that each of them has.
        self.room_classes = costs.options.smallest_shard or self.vocab
        self.least_width = min(
            self.vocab, round_up(ceil_div(self.vocab, _MOST_SLICES), costs.granule)
        )

    def quickest(self, choices: Iterable[Stages]) -> Stages | None:
        if self.quick:
            return next(iter(choices), None)
        return min(choices, key=lambda stages: sum(map(self.seconds, stages)), default=None)

    @functools.cached_property
    def seconds(self) -> Callable[[Stage], float]:
        return functools.cache(self.costs.seconds)

    @functools.cached_property
    def token_choices(self) -> list[int]:
        costs, total = self.costs, self.tokens
        if fixed := chunks.given_tokens(costs.sizes, costs.options):
            return [fixed]
        narrow = ceil_div(total, chunks.MOST_NARROW_CHUNKS)
        sizes = [narrow] + [costs.least_tokens << power for power in range(1 if self.quick else 12)]
        sizes += [] if self.quick else [768, 1536, 3072, *costs.good_chunks()]
        return sorted({self._even(x) for x in sizes if x <= max(_MOST_TOKENS, narrow)})

    def _even(self, tokens: int) -> int:
        multiple = self.costs.token_multiple if tokens < 256 else max(64, self.costs.token_multiple)
        if tokens <= self.costs.least_tokens:
            multiple = self.costs.least_tokens
        even = ceil_div(self.tokens, ceil_div(self.tokens, tokens))
        return min(self.tokens, round_up(even, multiple))

    def room_needed(self, stage: Stage) -> float:
        limit = self.spare_bytes - self.costs.temporary_bytes(stage)
        if limit < 0:
            return math.inf
        sizes = padded_sizes(self.costs.buffers(stage))
        return sum(sizes.values()) - fullest_packing(sizes, limit)[0]

    def fits(self, stage: Stage) -> bool:
        return self.room_needed(stage) <= len(stage.room)

    def room_from(self, first_class: int) -> range:
        start = round_up(first_class * self.row_bytes, BUFFER_ALIGNMENT)
        end = self.room_classes * self.row_bytes // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT
        return range(start, end) or NO_ROOM

    def training(self, stage: Stage, trained: range) -> Stage:
        """Return the stage with these classes to train, and the room after them."""
        costs, sums = self.costs, None
        if trained and costs.trains_weight:
            sums = chunks.weight_sum_dtype(costs.weight_dtype, costs.chunks(stage), costs.options)
        sums = None if sums == costs.weight_dtype else sums
        return stage._replace(trained=trained, sums=sums, room=self.room_from(trained.stop))

    def _most(self, least: int, most: int, stage_for: Callable[[int], Stage]) -> int | None:
        """Return the largest number of classes, in granules, for which a stage fits."""
        numbers = range(least, most + self.costs.granule, self.costs.granule)
        if not self.fits(stage_for(min(least, most))):
            return None
        fitting = bisect.bisect(
            numbers, False, lo=1, key=lambda number: not self.fits(stage_for(min(number, most)))
        )
        return min(numbers[fitting - 1], most)

    def _widest(self, least: int, most: int, stage_for: Callable[[int], Stage]) -> Iterator[Stage]:
        if (widest := self._most(least, most, stage_for)) is not None:
            yield from (
                stage_for(x) for x in self.costs.widths_near(widest) if x >= min(least, most)
            )

    def _shapes(self, kind: Kind, with_input: bool) -> Iterator[Stage]:
        choices = self.token_choices
        for tokens in self.costs.softmax_chunks(choices) if kind == "softmax" else choices:
            stage = Stage(kind, tokens, self.vocab, range(self.vocab), with_input=with_input)
            yield from self.costs.variants(stage)

    def loss_only(self) -> Iterator[Stages]:
        """Yield ways to make the loss alone. They have no room: the pass may have no dW."""
        least = self.least_width if self.costs.can_slice(False) else self.vocab
        for shape in self._shapes("softmax", False):
            stages = self._widest(least, self.vocab, functools.partial(_with_width, shape))
            yield from ([stage] for stage in stages)

    def with_softmax(self, with_input: bool) -> Iterator[Stages]:
        """Yield ways to make the loss and every gradient."""
        for shape in self._shapes("softmax", with_input):
            yield from self._completed(self._softmax_stages(shape))

    def _softmax_stages(self, shape: Stage) -> Iterator[Stage]:
        def holding(width: int) -> Stage:
            return self.training(shape._replace(width=width), range(width))

        def passing(width: int) -> Stage:
            return self.training(shape._replace(width=width), range(0))

        if self.costs.can_slice(shape.with_input):
            yield from self._widest(self.least_width, self.vocab, passing)
            if self.trains:
                yield from self._widest(self.least_width, self.vocab, holding)
        yield from self._training_the_most(shape)

    def _training_the_most(self, shape: Stage) -> Iterator[Stage]:
        most = self.vocab * self.trains
        trained = self._most(0, most, lambda count: self.training(shape, range(count)))
        if trained is not None:
            yield self.training(shape, range(trained))

    def sweeps(self, with_input: bool) -> Iterator[Stages]:
        """Yield ways to make every gradient from a known softmax."""
        if not with_input:
            if (stages := self.class_stages(0)) is not None:
                yield stages
            return
        for shape in self._shapes("sweep", True):
            yield from self._completed(self._sweep_stages(shape))

    def _sweep_stages(self, shape: Stage) -> Iterator[Stage]:
        def training_all(width: int) -> Stage:
            return self.training(shape._replace(width=width), range(self.vocab * self.trains))

        most = self._most_swept(shape.tokens, self.vocab)
        yield from self._widest(self.least_width, max(most, self.least_width), training_all)
        width = self.least_width
        while self.trains and width <= max(most, self.least_width):
            shapes = [shape._replace(width=x) for x in self.costs.widths_near(width)]
            shapes = [x for x in shapes if x.width >= self.least_width]
            yield from self._training_the_most(min(shapes, key=self.seconds))
            width *= 2

    def _most_swept(self, tokens: int, classes: int) -> int:
        return min(classes, round_up(_MOST_SWEPT_LOGITS // tokens, self.costs.granule))

    def _completed(self, firsts: Iterable[Stage]) -> Iterator[Stages]:
        for first in firsts:
            if (others := self.class_stages(first.trained.stop)) is not None:
                yield [first, *others]

    def class_stages(self, first_class: int) -> Stages | None:
        """Return sweeps that train the classes from this one on."""
        if first_class == self.vocab or not self.trains:
            return []
        return [
            clipped(stage, first_class, self.vocab)
            for stage in self._chain
            if stage.classes.stop > first_class
        ] or None

    @functools.cached_property
    def _chain(self) -> Stages:
        """Plan sweeps from the last class back: each has the room of those that follow it."""
        chain: Stages = []
        stop = self.vocab
        while stop:
            choices = [x for tokens in self.token_choices for x in self._ending_at(stop, tokens)]
            if not choices:
                return []
            best = min(choices, key=lambda stage: self.seconds(stage) / len(stage.classes))
            if best.sums and len(chain) >= _SHORT_CHAIN:
                best = self._in_several_slices(best)
            if chain and chain[0].sums is None:
                classes = range(best.classes.start, chain[0].classes.stop)
                longer = chain[0]._replace(classes=classes, trained=classes)
                added = self.seconds(longer) - self.seconds(chain[0])
                if _WORTH_A_STAGE * added <= self.seconds(best):
                    best = longer
                    del chain[0]
            chain.insert(0, best)
            stop = best.classes.start
        return chain

    def _in_several_slices(self, stage: Stage) -> Stage:
        """Halve a sweep's one slice, and fill the bytes that this frees with more classes' sums."""
        stop, granule = stage.classes.stop, self.costs.granule
        end, width = round_up(stop, granule), round_up(ceil_div(stage.width, 2), granule)

        def stage_for(count: int) -> Stage:
            classes = range(end - count, stop)
            return stage._replace(width=width, classes=classes, trained=classes)

        count = self._most(least := end - stage.classes.start, end, stage_for)
        return stage if count is None or count == least else stage_for(count)

    def _ending_at(self, stop: int, tokens: int) -> Iterator[Stage]:
        end = round_up(stop, self.costs.granule)

        def stage_for(width: int) -> Stage:
            stage = self.training(Stage("sweep", tokens, width, range(0)), range(stop))
            # Go on until the room has doubled. With sums of its own, take one slice.
            wanted = width if stage.sums else max(width, self.vocab - stop)
            classes = range(max(0, end - round_up(wanted, width)), stop)
            return stage._replace(classes=classes, trained=classes)

        yield from self._widest(self.costs.granule, self._most_swept(tokens, end), stage_for)


def _with_width(stage: Stage, width: int) -> Stage:
    return stage._replace(width=width)


def clipped(stage: Stage, first_class: int, vocab: int) -> Stage:
    """Return the stage for only the classes from `first_class` up to `vocab`."""
    classes, trained = (
        range(max(whole.start, first_class), min(whole.stop, vocab))
        for whole in (stage.classes, stage.trained)
    )
    width = max(1, min(stage.width, len(classes)))
    return stage._replace(classes=classes, trained=trained, width=width)
