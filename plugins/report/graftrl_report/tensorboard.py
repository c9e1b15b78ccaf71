"""Logging to TensorBoard. Any other logger is the same three methods."""

import numbers
from pathlib import Path
from typing import Any

import graftrl
from graftrl_report import extras


class TensorBoard:
    """A callback that writes each number in the metrics, to `folder` or else to `tensorboard/` in the run's."""

    def __init__(self, folder: str | Path | None = None) -> None:
        extras.require("tensorboard", "tensorboard")
        self.folder = folder

    def graftrl_start(self, algorithm: graftrl.Algorithm) -> None:
        if self.folder is not None:
            self._folder = Path(self.folder).expanduser()
        elif algorithm.folder is not None:
            self._folder = algorithm.folder.path / "tensorboard"
        else:
            raise graftrl.GraftError("This run has no folder to log in. Give `make` out=DIR, or TensorBoard a folder.")
        self._first_step = algorithm.steps + 1
        self._writer: Any = None  # Opened later, so that a run which fails at once leaves its folder free.

    def graftrl_iteration(self, algorithm: graftrl.Algorithm, metrics: dict[str, Any]) -> None:
        lines = [metrics]
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            if not any(self._folder.glob("events.out.tfevents.*")):
                lines = algorithm.history
            # What was logged after the checkpoint that this run resumes from is of work that is being done again.
            self._writer = SummaryWriter(str(self._folder), purge_step=self._first_step, flush_secs=10)
            settings = graftrl.config_file.dumps(algorithm.settings.dump())
            self._writer.add_text("settings", f"```\n{settings}```", self._first_step)
        for line in lines:
            for name, value in line.items():
                if name != "steps" and isinstance(value, numbers.Real):
                    self._writer.add_scalar(name, value, line["steps"])

    def graftrl_end(self, algorithm: graftrl.Algorithm) -> None:
        if self._writer is not None:
            self._writer.close()
