"""Save all of E in dW itself, where a class's E is no longer than its row of dW.

E lies at the end of dW. wgrad then writes dW from the front, a slice at a time, over E that it has
already read. If the gap between them is too narrow, it copies a slice of E out first.
"""

from collections.abc import Iterator

from flce.integers import ceil_div
from flce.plan.search import Phases, Search
from flce.runtime.passes import NOTHING, Phase, WgradSlice
from flce.runtime.workspace import BUFFER_ALIGNMENT, buffers_of

_COPIED_MIB = (0, 4, 8, 16, 24, 32)  # a copy that stays in L2
_MOST_SLICES = 128


def in_place(search: Search, with_dgrad: bool, whole: bool = False) -> Iterator[Phases]:
    """Yield ways to make the loss and every gradient. Only `whole` ones recompute nothing."""
    backend, vocab, multiple = search.backend, search.vocab, search.backend.class_multiple
    saving = Phase("softmax", 0, 0, range(vocab), range(multiple), with_dgrad, True, saved_at=0)
    group_bytes, *others = (x.padded_bytes for x in buffers_of(backend.saved(saving)))
    if group_bytes > multiple * search.row_bytes:
        return
    beside = Search(backend, search.spare_bytes - sum(others), search.quick)
    for saved in _saved_choices(search, whole or not backend.can_slice(with_dgrad)):
        if (later := beside.class_phases(saved)) is None:
            continue
        wgrad = beside.quickest([x] for x in _wgrad_phases(beside, saved, group_bytes))
        if wgrad is None or (start := wgrad[0].saved_at) is None:
            continue
        shape = saving._replace(
            width=saved, wgrad_classes=range(saved), saved_at=start, free_bytes=range(start)
        )
        sized = (shape._replace(tokens=tokens) for tokens in search.token_choices)
        for first in filter(beside.fits, (x for each in sized for x in backend.variants(each))):
            yield [first, *wgrad, *later]


def _saved_choices(search: Search, whole: bool) -> Iterator[int]:
    yield search.vocab
    groups, left = ceil_div(search.vocab, search.backend.class_multiple), 1
    while not whole and left <= groups // 4:
        yield (groups - left) * search.backend.class_multiple
        left = ceil_div(left * 3, 2)


def _wgrad_phases(search: Search, saved: int, group_bytes: int) -> Iterator[Phase]:
    multiple, free = search.backend.class_multiple, search.free_from(saved)
    widths = {multiple} | {(mib << 20) // group_bytes * multiple for mib in _COPIED_MIB}
    for most in sorted(width for width in widths if width < saved):
        phase = Phase("wgrad", search.tokens, most, range(saved), range(saved), saved_at=0)
        phase = phase._replace(width=search.quickest_wgrad_width(most))
        if (needed := search.bytes_over_budget(phase)) > len(free):
            continue
        end = search.free_from(0).stop - int(needed)
        start = end - ceil_div(saved, multiple) * group_bytes
        if start >= 0 and (slices := _slices(search, phase, start, group_bytes)):
            own_bytes = range(end, end + int(needed)) or NOTHING
            width = phase.width * any(each.copied for each in slices)
            assert start % BUFFER_ALIGNMENT == 0
            yield phase._replace(width=width, saved_at=start, slices=slices, free_bytes=own_bytes)


def _slices(search: Search, phase: Phase, start: int, group_bytes: int) -> tuple[WgradSlice, ...]:
    """Return no slices if wgrad cannot get through."""
    multiple, saved = search.backend.class_multiple, len(phase.wgrad_classes)

    def writable(unread: int) -> int:
        """Return how many rows of dW lie before the E of this class."""
        return (start + unread // multiple * group_bytes) // search.row_bytes

    slices: list[WgradSlice] = []
    done = 0
    while done < saved and len(slices) < _MOST_SLICES:
        free = (writable(done) - done) // multiple * multiple
        if writable(done) >= saved:
            slices.append(WgradSlice(range(done, saved)))
        elif free >= max(multiple, phase.width // 2):
            slices.append(WgradSlice(range(done, done + search.quickest_wgrad_width(free))))
        elif phase.width and min(saved, writable(done + phase.width)) >= done + phase.width:
            slices.append(WgradSlice(range(done, done + phase.width), copied=True))
        elif done + phase.width >= saved:
            slices.append(WgradSlice(range(done, saved), copied=True))
        else:
            return ()
        done = slices[-1].classes.stop
    return tuple(slices) if done == saved else ()
