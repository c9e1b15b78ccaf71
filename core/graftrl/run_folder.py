"""A run folder: `config.toml`, `metrics.jsonl` and `checkpoints/`, with one writer at a time."""

import contextlib
import itertools
import json
import math
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from graftrl import checkpoint, config_file
from graftrl.checkpoint import UNFINISHED, Checkpoint
from graftrl.errors import GraftError

CONFIG, METRICS, CHECKPOINTS, LOCK = "config.toml", "metrics.jsonl", "checkpoints", ".lock"
KEPT = "keep"
"""A checkpoint with a file of this name in it is never dropped."""


class History:
    """A run's lines of metrics. They lie in a temporary file, so that a long run's memory stays flat."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 18)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, metrics: dict[str, Any]) -> bytes:
        # JSON has no NaN or infinity.
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        line = json.dumps(finite, default=float).encode() + b"\n"
        self._file.write(line)
        return line

    def lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        try:
            yield from iter(self._file.readline, b"")
        finally:
            self._file.seek(0, 2)

    def read(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lines()]

    def restore(self, path: Path, count: int) -> None:
        """Take the first `count` lines of a file. Later ones are of work that will be done again."""
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            self._file.writelines(line for line in itertools.islice(file, count) if line.endswith(b"\n"))


class RunFolder:
    def __init__(self, path: Path, last: str | None = None) -> None:
        self.path = path
        self.last = last
        """The newest checkpoint, as far as this run knows. Any other there means another run's work."""

    def check_ours(self) -> None:
        with _explained(self.path):
            if self.last is None:
                leftovers = re.compile(rf"{re.escape(LOCK)}|{CHECKPOINTS}|.*{UNFINISHED}(/.*)?")
                found = (file.relative_to(self.path).as_posix() for file in self.path.rglob("*"))
                if self.path.is_file() or not all(leftovers.fullmatch(name) for name in found):
                    raise GraftError(
                        f"{self.path} already exists, and is never overwritten. Choose another folder"
                        + (f", or go on with `graftrl resume {self.path}`." if checkpoints(self.path) else ".")
                    )
            elif [path.name for path in checkpoints(self.path)[-1:]] not in ([self.last], []):
                raise GraftError(f"The run in {self.path} has gone on since it was loaded. Load it again.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / LOCK, blocking=False)
        if self.last is None:
            self.check_ours()  # Before the lock file is put among someone else's.
        with _explained(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise GraftError(f"Another process is writing the run in {self.path}.") from None
        try:
            self.check_ours()
            for leftover in self.path.glob(f"{CHECKPOINTS}/*{UNFINISHED}"):
                shutil.rmtree(leftover)
            yield
        finally:
            lock.release()

    def describe(self, settings: dict[str, Any], history: History) -> None:
        """Bring the config and the metrics into line with the run, each in one atomic move."""
        for name, lines in ((CONFIG, [config_file.dumps(settings).encode()]), (METRICS, history.lines())):
            scratch = self.path / (name + UNFINISHED)
            with _explained(scratch):
                with scratch.open("wb") as file:
                    file.writelines(lines)
                checkpoint.sync(scratch)
                scratch.replace(self.path / name)

    def log(self, line: bytes) -> None:
        with _explained(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            file.write(line)

    def save(self, state: dict[str, Any], steps: int, keep: int, best_steps: int | None, kept: bool) -> Path:
        """Add a checkpoint, then drop all but the last `keep`, the best, and those that were asked to be `kept`."""
        number = 0 if self.last is None else int(self.last.partition("-")[0]) + 1
        path = self.path / CHECKPOINTS / f"{number:06}-step{steps}"
        if (self.path / METRICS).exists():
            with _explained(self.path / METRICS):
                checkpoint.sync(self.path / METRICS)
        checkpoint.write(path, state)
        self.last = path.name
        if kept:
            with _explained(path / KEPT):
                (path / KEPT).touch()
        best = _at_step(self.path, best_steps)
        for old in checkpoints(self.path)[:-keep]:
            if old != best and not (old / KEPT).exists():
                _drop(old)
        return path

    def discard(self) -> None:
        """Remove a run that has only its first checkpoint. What else has been put in the folder stays."""
        if [path.name for path in checkpoints(self.path)] == [self.last] and not any(self.path.glob(f"*/*/{KEPT}")):
            for name in (CONFIG, METRICS):
                (self.path / name).unlink(missing_ok=True)
            _drop(checkpoints(self.path)[0])
            self.last = None


def _drop(path: Path) -> None:
    # Renamed first, so that a kill in mid-deletion leaves nothing that looks like a checkpoint.
    shutil.rmtree(path.rename(path.with_name(path.name + UNFINISHED)))


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    found = [path for path in run.glob(f"{CHECKPOINTS}/*") if re.fullmatch(r"\d+-step\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[0]))


def open_checkpoint(path: Path, which: str = "last") -> Checkpoint:
    """The checkpoint at `path`, or a run folder's `last` or `best`, which may also be written `RUN/best`."""
    if path.name in ("last", "best") and not path.exists():
        path, which = path.parent, path.name
    if which not in ("last", "best"):
        raise GraftError(f"The checkpoint must be 'last' or 'best', not {which!r}.")
    if (path / checkpoint.STATE).exists() or (path / checkpoint.TENSORS).exists():
        return Checkpoint(path)
    if not (saved := checkpoints(path)):
        raise GraftError(f"There is no checkpoint in {path}." if path.exists() else f"There is no folder {path}.")
    last = Checkpoint(saved[-1])
    if which == "last":
        return last
    if (best := _at_step(path, last["run"]["best_steps"])) is None:
        raise GraftError(f"The run in {path} has no best checkpoint. Training with `out` and `eval_every` keeps one.")
    return Checkpoint(best)


def _at_step(run: Path, steps: int | None) -> Path | None:
    return next((path for path in checkpoints(run) if path.name.endswith(f"-step{steps}")), None)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GraftError(f"Cannot write {path}: {error.strerror}.") from None
