"""Several writers of one results file, and paths that must not be replaced."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from results_samples import as_csv, row

from flce.bench.errors import BenchError
from flce.bench.files import write_atomically
from flce.bench.results import locked_rows, merge_rows, read_rows

ROOT = Path(__file__).parents[3]
BENCH = "bench --device cpu --window 0.001 --rounds 1 --tokens 8 --vocab 20 --providers eager"
SWEEP = """
import sys
from flce.bench.cli import main
print("ready", flush=True)
sys.stdin.readline()
sys.exit(main(sys.argv[1:]))
"""
KILLED_WHILE_WRITING = """
import os, pathlib, sys
from flce.bench.results import merge_rows
os.fsync = lambda _: (print("ready", flush=True), sys.stdin.readline())
merge_rows(pathlib.Path(sys.argv[1]), [], overwrite=False)
"""


@pytest.fixture
def start(tmp_path):
    processes = []

    def python(program, *arguments):
        process = subprocess.Popen(
            [sys.executable, "-c", program, *map(str, arguments)],
            cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        processes.append(process)
        return process

    yield python
    for process in processes:
        with process:
            process.kill()


@pytest.mark.slow
def test_sweeps_lose_no_rows_however_they_spell_the_file(tmp_path, start):
    path = tmp_path / "data" / "results.csv"
    path.parent.mkdir()
    (tmp_path / "link.csv").symlink_to(path)
    (tmp_path / "folder").symlink_to(path.parent)
    spellings = {8: path, 16: "link.csv", 24: "folder/../data/results.csv"}
    tokens = range(1, 21)
    sweeps = [
        start(SWEEP, *BENCH.split(), "--tokens", *tokens, "--hidden", hidden, "--csv", spelling)
        for hidden, spelling in spellings.items()
    ]
    assert [sweep.stdout.readline() for sweep in sweeps] == ["ready\n"] * 3
    for sweep in sweeps:
        print(file=sweep.stdin, flush=True)
    for sweep in sweeps:
        sweep.communicate(timeout=300)
        assert sweep.returncode == 0
    assert len(read_rows(path)) == len(spellings) * len(tokens) * 3  # speed, memory, throughput
    assert (tmp_path / "link.csv").is_symlink()


def test_a_killed_writer_leaves_the_file_whole_and_unlocked(tmp_path, start):
    path = tmp_path / "results.csv"
    merge_rows(path, [row()], overwrite=False)
    writer = start(KILLED_WHILE_WRITING, path)
    assert writer.stdout.readline() == "ready\n"
    writer.kill()
    merge_rows(path, [row(x_value="1")], overwrite=False)
    assert read_rows(path) == [row(), row(x_value="1")]


@pytest.fixture
def open_folder():
    """A folder of an ordinary user's: root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("has_lock_file", [False, True])
def test_a_read_only_folder_is_named_at_once_and_still_reads(open_folder, has_lock_file):
    path = open_folder / "results.csv"
    path.write_text(as_csv(row()), "utf-8")
    if has_lock_file:
        merge_rows(path, [], overwrite=False)
    open_folder.chmod(0o555)
    cause = r"^cannot write \S+/results.csv: Permission denied$"
    with pytest.raises(BenchError, match=cause), locked_rows(path):
        pass
    assert read_rows(path) == [row()]


@pytest.fixture(params=["fifo", "link to a fifo", "device", "folder"])
def special(request, tmp_path):
    path = tmp_path / "special"
    if request.param == "fifo":
        os.mkfifo(path)
    elif request.param == "link to a fifo":
        os.mkfifo(tmp_path / "fifo")
        path.symlink_to("fifo")
    elif request.param == "folder":
        path.mkdir()
    else:
        try:
            os.mknod(path, stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
        except PermissionError:
            pytest.skip("this user may not make a device")
    return path


def test_only_a_regular_file_is_replaced(flce, special, tmp_path):
    mode, files = special.stat().st_mode, set(tmp_path.iterdir())
    assert flce(f"{BENCH} --csv special", status=1) == (
        "flce bench: cannot write special: it is a folder, a FIFO or a device, not a regular file\n"
    )
    with pytest.raises(BenchError, match="not a regular file"):
        write_atomically(special, b"a summary")
    assert (special.stat().st_mode, set(tmp_path.iterdir())) == (mode, files)


def test_a_picture_never_replaces_a_fifo(flce, tmp_path):
    merge_rows(tmp_path / "results.csv", [row()], overwrite=False)
    flce("plot results.csv --output out")
    (picture,) = (tmp_path / "out").iterdir()
    picture.unlink()
    os.mkfifo(picture)
    assert "not a regular file" in flce("plot results.csv --output out --overwrite", status=1)
    assert picture.is_fifo()


def test_a_loop_of_links_gets_one_line(flce, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (line,) = flce(f"{BENCH} --csv loop", status=1).splitlines()
    assert line.startswith("flce bench: cannot write loop: Too many levels")


def test_a_file_keeps_its_permissions_under_the_longest_name(tmp_path):
    path = tmp_path / ("x" * 255)
    path.touch(0o640)
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o640)
