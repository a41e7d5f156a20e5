import shlex

import pytest
from matplotlib import pyplot

from flce.bench.cli import main


@pytest.fixture
def flce(tmp_path, monkeypatch, capsys):
    """Run a command in an empty folder, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "150")
    pyplot.switch_backend("agg")

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        return "".join(capsys.readouterr())

    return run
