"""What git knows of the user's checkout. Nothing here writes to it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from flce.bench.errors import BenchError


class Commit(NamedTuple):
    id: str = "unknown"
    dirty: bool | None = None

    def __str__(self) -> str:
        if self.dirty is None:
            return "an unknown commit"
        return f"commit {self.id[:12]}{' with uncommitted changes' if self.dirty else ''}"


def _git(folder: Path, *arguments: str, **environment: str) -> str:
    # A git hook that runs pytest sets these for its own repository and index.
    inherited = os.environ.keys() - {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
    settings = ["core.splitIndex=false", "core.fsmonitor=false"]
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *(x for s in settings for x in ("-c", s)), *arguments],
            cwd=folder,
            env={name: os.environ[name] for name in inherited} | environment,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
    except OSError as error:
        raise BenchError(f"git cannot be run: {error}") from None
    if done.returncode:
        reason = done.stderr.strip().partition("\n")[0]
        raise BenchError(f"git {arguments[0]} failed in {folder}: {reason}")
    return done.stdout.removesuffix("\n")


def top_folder(folder: Path) -> Path:
    return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()


def commit_of(folder: Path, runs: Path) -> Commit:
    """Return the commit that `folder` holds. Files under `runs` are results, not code."""
    try:
        top, head = top_folder(folder), _git(folder, "rev-parse", "--verify", "HEAD^{commit}")
        if not _git(folder, "ls-tree", "HEAD", "."):  # a copy, inside some other repository
            return Commit()
        status = _git(top, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    except BenchError:
        return Commit()
    changed = [
        top / entry[3:]
        for entry in status.split("\0")
        if entry and (not entry.startswith("??") or entry.endswith(".py"))
    ]
    is_result = [path.suffix == ".json" and path.is_relative_to(runs) for path in changed]
    return Commit(head, not all(is_result))


def resolve(top: Path, revision: str) -> str:
    try:
        commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        if not commit.isalnum():  # as for ^main
            raise BenchError(commit)
        return commit
    except BenchError:
        if _git(top, "rev-parse", "--is-shallow-repository") == "true":
            raise BenchError(
                f"this clone is shallow and lacks {revision!r}; run `git fetch --unshallow`"
            ) from None
        raise BenchError(f"{revision!r} names no commit of {top}") from None


def export(top: Path, commit: str, tree: Path) -> None:
    """Write a commit's files to `tree`, through an index of their own.

    `git archive` would leave out what is marked export-ignore, as tests often are.
    """
    index = str(tree.with_name("index"))
    _git(top, "read-tree", "--no-sparse-checkout", commit, GIT_INDEX_FILE=index)
    _git(top, "checkout-index", "--all", f"--prefix={tree}/", GIT_INDEX_FILE=index)
