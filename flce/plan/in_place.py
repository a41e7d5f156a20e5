"""Keep all of E in dW itself, where a class's E is no longer than its row of dW.

E lies at the end of dW. Product 3 then writes dW from the front, a slice at a time, over E that
it has already read. If the gap between them is too narrow, it copies a slice of E out first.
"""

from collections.abc import Iterator

from flce.integers import ceil_div
from flce.plan.buffers import BUFFER_ALIGNMENT
from flce.plan.placement import padded_sizes
from flce.plan.search import Search, Stages
from flce.plan.stages import NO_ROOM, Cut, Stage

_MOVED_MIB = (0, 4, 8, 16, 24, 32)  # a copy that stays in L2
_MOST_CUTS = 128


def in_place(search: Search, with_input: bool, whole: bool = False) -> Iterator[Stages]:
    """Yield ways to make the loss and every gradient. Only `whole` ones repeat no product."""
    costs, vocab, granule = search.costs, search.vocab, search.costs.granule
    keeper = Stage("softmax", 0, 0, range(vocab), range(granule), with_input, True, kept_at=0)
    kept = padded_sizes(costs.kept(keeper))
    granule_bytes = kept.pop("kept_exps")
    if granule_bytes > granule * search.row_bytes:
        return
    beside = Search(costs, search.spare_bytes - sum(kept.values()), search.quick)
    for held in _held_choices(search, whole or not costs.can_slice(with_input)):
        if (others := beside.class_stages(held)) is None:
            continue
        weights = beside.quickest([x] for x in _weights_stages(beside, held, granule_bytes))
        if weights is None or (start := weights[0].kept_at) is None:
            continue
        shape = keeper._replace(width=held, trained=range(held), kept_at=start, room=range(start))
        sized = (shape._replace(tokens=tokens) for tokens in search.token_choices)
        for first in filter(beside.fits, (x for each in sized for x in costs.variants(each))):
            yield [first, *weights, *others]


def _held_choices(search: Search, whole: bool) -> Iterator[int]:
    yield search.vocab
    granules, left = ceil_div(search.vocab, search.costs.granule), 1
    while not whole and left <= granules // 4:
        yield (granules - left) * search.costs.granule
        left = ceil_div(left * 3, 2)


def _weights_stages(search: Search, held: int, granule_bytes: int) -> Iterator[Stage]:
    granule, free = search.costs.granule, search.room_from(held)
    widths = {granule} | {(mib << 20) // granule_bytes * granule for mib in _MOVED_MIB}
    for most in sorted(width for width in widths if width < held):
        stage = Stage("weights", search.tokens, most, range(held), range(held), kept_at=0)
        stage = stage._replace(width=_quickest_width(search, stage, most))
        if (needed := search.room_needed(stage)) > len(free):
            continue
        end = search.room_from(0).stop - int(needed)
        start = end - ceil_div(held, granule) * granule_bytes
        if start >= 0 and (cuts := _cuts(search, stage, start, granule_bytes)):
            room = range(end, end + int(needed)) or NO_ROOM
            width = stage.width * any(each.moved for each in cuts)
            assert start % BUFFER_ALIGNMENT == 0
            yield stage._replace(width=width, kept_at=start, cuts=cuts, room=room)


def _quickest_width(search: Search, stage: Stage, most: int) -> int:
    def seconds_a_class(width: int) -> float:
        one = range(width)
        return search.seconds(stage._replace(width=0, trained=one, cuts=(Cut(one),))) / width

    return most and min(search.costs.widths_near(most), key=seconds_a_class)


def _cuts(search: Search, stage: Stage, start: int, granule_bytes: int) -> tuple[Cut, ...]:
    """Return no cuts if product 3 cannot get through."""
    granule, held = search.costs.granule, len(stage.trained)

    def writable(unread: int) -> int:
        """Return how many rows of dW lie before the E of this class."""
        return (start + unread // granule * granule_bytes) // search.row_bytes

    cuts: list[Cut] = []
    done = 0
    while done < held and len(cuts) < _MOST_CUTS:
        free = (writable(done) - done) // granule * granule
        if writable(done) >= held:
            cuts.append(Cut(range(done, held)))
        elif free >= max(granule, stage.width // 2):
            cuts.append(Cut(range(done, done + _quickest_width(search, stage, free))))
        elif stage.width and min(held, writable(done + stage.width)) >= done + stage.width:
            cuts.append(Cut(range(done, done + stage.width), moved=True))
        elif done + stage.width >= held:
            cuts.append(Cut(range(done, held), moved=True))
        else:
            return ()
        done = cuts[-1].classes.stop
    return tuple(cuts) if done == held else ()
