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
        from torch.utils.tensorboard import SummaryWriter

        if self.folder is not None:
            folder = Path(self.folder).expanduser()
        elif algorithm.folder is not None:
            folder = algorithm.folder.path / "tensorboard"
        else:
            raise graftrl.GraftError("This run has no folder to log in. Give `make` out=DIR, or TensorBoard a folder.")
        new = not any(folder.glob("events.out.tfevents.*"))
        # What was logged after the checkpoint that this run resumes from is of work that will be done again.
        self._writer = SummaryWriter(str(folder), purge_step=algorithm.steps + 1, flush_secs=10)
        if new:
            settings = graftrl.config_file.dumps(algorithm.settings.dump())
            self._writer.add_text("settings", f"```\n{settings}```")
            for metrics in algorithm.history:
                self.graftrl_iteration(algorithm, metrics)

    def graftrl_iteration(self, algorithm: graftrl.Algorithm, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if name != "steps" and isinstance(value, numbers.Real):
                self._writer.add_scalar(name, value, metrics["steps"])

    def graftrl_end(self, algorithm: graftrl.Algorithm) -> None:
        self._writer.close()
