"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def run_examples(page, about="", **names):
    """Run the Python blocks that mention `about`, and return their variables."""
    examples = [block for block in blocks(page, "python") if about in block]
    assert examples
    for example in examples:
        exec(example, names)
    return names
