"""`Journal`: a run's metrics and best score, and the order in which they and its checkpoints reach the disk."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from graftrl.errors import GraftError
from graftrl.run_folder import History, RunFolder
from graftrl.settings import Settings


class Journal:
    """`snapshot` gives a checkpoint's contents, and `saved` hears where each was written."""

    def __init__(
        self, settings: Settings, snapshot: Callable[[], dict[str, Any]], saved: Callable[[Path], None]
    ) -> None:
        self._settings, self._snapshot, self._saved = settings, snapshot, saved
        self.folder: RunFolder | None = None
        self.history = History()
        self.changed: dict[str, Any] = {}
        """Settings changed on resuming, which the next line of metrics records."""
        self.best_steps: int | None = None
        self.best_return: float | None = None
        self._copies: dict[Path, RunFolder] = {}
        self._writing = False

    @contextlib.contextmanager
    def writing(self, begun: Callable[[], bool]) -> Iterator[None]:
        """Hold the folder while training. A new run that fails before it has `begun` leaves it free again."""
        if (folder := self.folder) is None:
            yield
            return
        with folder.locked():
            new, self._writing = folder.last is None, True
            try:
                if new or self.changed:
                    self.checkpoint()
                self._describe(folder)
                yield
            except Exception:
                if new and not begun():
                    folder.discard()
                raise
            finally:
                self._writing = False

    def score(self, steps: int, evaluation: float) -> None:
        if self.best_return is None or evaluation > self.best_return:
            self.best_steps, self.best_return = steps, evaluation

    def forget_best(self) -> None:
        self.best_steps = self.best_return = None

    @contextlib.contextmanager
    def entry(self, metrics: dict[str, Any]) -> Iterator[None]:
        """Log `metrics` as the block leaves them. Each iteration has a line, even if measuring it fails."""
        try:
            yield
        finally:
            if self.changed:
                metrics["changed"], self.changed = self.changed, {}
            line = self.history.append(metrics)
        if self.folder is not None:
            self.folder.log(line)

    def checkpoint(self) -> None:
        if self.folder is not None:
            self._checkpoint(self.folder, kept=False)

    def rescue(self) -> None:
        """Save what can be saved after an error."""
        if self.folder is not None:
            with contextlib.suppress(GraftError):  # On a full disk, the first error says it best.
                self._describe(self.folder)
                self.checkpoint()

    def save(self, path: str | Path | None) -> Path:
        """A checkpoint that is never dropped, in the run's folder or a new one at `path`."""
        folder, place = self.folder, None if path is None else Path(path).expanduser().resolve()
        if place is not None and (folder is None or place != folder.path):
            folder = self._copies.setdefault(place, RunFolder(place))
        if folder is None:
            raise GraftError("This run has no folder. Give `save` a path.")
        with contextlib.nullcontext() if self._writing and folder is self.folder else folder.locked():
            # The metrics that a checkpoint counts go first, but a folder is a run only once it has a checkpoint.
            if not (new := folder.last is None):
                self._describe(folder)
            saved = self._checkpoint(folder, kept=True)
            if new:
                self._describe(folder)
            return saved

    def _describe(self, folder: RunFolder) -> None:
        folder.describe(self._settings.dump(), self.history)

    def _checkpoint(self, folder: RunFolder, kept: bool) -> Path:
        state = {"settings": self._settings.dump()} | self._snapshot()
        keep = self._settings.configs["algorithm"].keep_checkpoints
        path = folder.save(state, state["run"]["steps"], keep, self.best_steps, kept)
        self._saved(path)
        return path

    def state_dict(self) -> dict[str, Any]:
        return {"best_steps": self.best_steps, "best_return": self.best_return, "changed": self.changed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_steps, self.best_return, self.changed = state["best_steps"], state["best_return"], state["changed"]
