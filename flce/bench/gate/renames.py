"""Match a call's renamed kernels to those of its reference."""

import collections
from collections.abc import Collection, Container


def renames(old: Collection[str], new: Collection[str]) -> dict[str, str]:
    """Return the new name of each renamed kernel. Both sides come in the order of first launch.

    Unshared names are paired in order if both sides have equally many after the same shared kernel.
    """
    gone, added = _own_names(old, new), _own_names(new, old)
    return {
        before: now
        for place, names in gone.items()
        if len(names) == len(added[place])
        for before, now in zip(names, added[place], strict=True)
    }


def _own_names(names: Collection[str], others: Container[str]) -> dict[str | None, list[str]]:
    """Return the names that `others` lacks, by the last shared name before them."""
    own, place = collections.defaultdict(list), None
    for name in names:
        if name in others:
            place = name
        else:
            own[place].append(name)
    return own
