"""What all pictures share: their look and their file names."""

import hashlib
import json
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib import color_sequences, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from flce.bench.files import slug

Panel = Callable[[Axes], None]
Key = tuple[str, ...]

_COLOURS = [*color_sequences["tab20"][::2], *color_sequences["tab20"][1::2]]
STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=_COLOURS, marker=list("osD^vP*X<>" * 2)),
    "axes.grid": True,
    "grid.alpha": 0.3,
    "text.parse_math": False,  # a dollar sign in a label is plain text
}


class Chart(NamedTuple):
    key: Key  # unique among the charts, unlike the name
    name_parts: tuple[str, ...]
    title: str
    panels: Sequence[Panel]  # from top to bottom, over one x axis


def file_names(charts: Sequence[Chart]) -> dict[Key, str]:
    """Name each chart. Those whose names clash, in any letter case, get a digest of their key."""
    stems = {c.key: "_".join(map(slug, filter(None, c.name_parts)))[:240] for c in charts}
    uses = Counter(map(str.lower, stems.values()))
    for key, stem in stems.items():
        if uses[stem.lower()] > 1:  # no slug holds a dot, so this makes no new clash
            stems[key] += f".{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:10]}"
    return {key: f"{stem}.png" for key, stem in stems.items()}


def render(chart: Chart) -> Figure:
    """Draw a chart. Call it, and save or show the figure, under `STYLE`."""
    count = len(chart.panels)
    figure, grid = pyplot.subplots(
        count, sharex=True, squeeze=False, figsize=(9, 3.5 + 1.5 * count), layout="constrained"
    )
    for draw, axes in zip(chart.panels, grid.flat, strict=True):
        draw(axes)
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    # matplotlib's own wrapping reads dollar signs as mathtext, whatever the style says.
    figure.suptitle("\n".join(textwrap.fill(line, 90) for line in chart.title.splitlines()))
    return figure
