"""Shows a run's progress on standard error: a bar in a terminal, and plain lines anywhere else."""

from __future__ import annotations

import datetime
import logging
import time
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

if TYPE_CHECKING:
    from graftrl.algorithm import Algorithm

SECONDS_BETWEEN_LINES = 5


class ProgressDisplay(logging.Handler):
    """A callback. It also prints graftrl's notices, so that they do not break the bar."""

    def graftrl_start(self, algorithm: Algorithm) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._marks = [(time.monotonic(), algorithm.steps)] * 2
        self._unshown = ""
        self._bar = None
        if self._console.is_terminal:
            self._bar = Progress(BarColumn(20), TextColumn("{task.description}", markup=False), console=self._console)
            self._task = self._bar.add_task("starting", total=algorithm.config.steps, completed=algorithm.steps)
            self._bar.start()
        logger = logging.getLogger("graftrl")
        self._level = logger.level
        if not logger.hasHandlers():
            logger.addHandler(self)
            logger.setLevel(logging.INFO)

    def graftrl_iteration(self, algorithm: Algorithm, metrics: dict[str, Any]) -> None:
        now, steps, budget = time.monotonic(), metrics["steps"], algorithm.config.steps
        # Speed is that of the last few seconds, so that time spent compiling is soon forgotten.
        then, steps_then = self._marks[0]
        speed = (steps - steps_then) / max(now - then, 1e-9)
        left = datetime.timedelta(seconds=round(max(budget - steps, 0) / speed)) if speed else "?"
        score = metrics.get("episode_return")
        shown = "" if score is None else f"  return {score:,.1f}"
        self._unshown = f"{steps:,}/{budget:,} steps{shown}  {speed:,.{0 if speed > 10 else 2}f} steps/s  {left} left"
        if self._bar is not None:
            self._bar.update(self._task, completed=steps, description=self._unshown)
        if now - self._marks[1][0] >= SECONDS_BETWEEN_LINES:
            self._marks = [self._marks[1], (now, steps)]
            self._print_line()

    def graftrl_end(self, algorithm: Algorithm) -> None:
        self._print_line()
        if self._bar is not None:
            self._bar.stop()
        logging.getLogger("graftrl").removeHandler(self)
        logging.getLogger("graftrl").setLevel(self._level)

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(record.getMessage())

    def _print_line(self) -> None:
        if self._bar is None and self._unshown:
            self._console.print(self._unshown)
        self._unshown = ""
