"""`Cluster`: how a plugin takes over the work of a run that asks for `workers` or `learners`."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

from graftrl.errors import GraftError
from graftrl.registry import registry

if TYPE_CHECKING:
    from graftrl.algorithm import Algorithm
    from graftrl.collector import Collector


class Cluster(abc.ABC):
    """A run's other processes. It is made before the run's parts, and starts none until there is work."""

    def __init__(self, run: Algorithm) -> None:
        self.run = run

    @abc.abstractmethod
    def collector(self) -> Collector:
        """The run's collector."""

    @abc.abstractmethod
    def attach(self) -> None:
        """The parts are made. Take over their work, or refuse a run that cannot be spread."""

    @abc.abstractmethod
    def release(self, going_on: bool = False) -> None:
        """End the processes. With `going_on`, first fetch what new ones need to take up where these stop."""


def cluster_for(run: Algorithm) -> Cluster | None:
    if not run.config.spreads:
        return None
    for entry in registry().entries:
        if entry.kind == "cluster":
            cluster: Cluster = entry.load()(run)
            return cluster
    raise GraftError(
        "`workers` and `learners` need a plugin with a cluster, and `graftrl plugins` lists none. "
        "Install one (the README names it), or go without: workers=0 learners=1."
    )
