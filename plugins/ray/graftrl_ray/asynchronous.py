"""`Asynchronous`: the loop in which workers do not wait for the learner."""

from typing import Any

import graftrl
from graftrl import GraftError


class Asynchronous(graftrl.Algorithm):
    """Each rollout goes into the buffer under the version that acted, and `max_age` evicts what is too stale.

    Without workers it is the usual loop. For another algorithm: `class Mine(Asynchronous, DQN)`.
    """

    def setup(self) -> None:
        super().setup()
        self._lags: list[int] = []
        for buffer in getattr(self.buffer, "members", {"": self.buffer}).values():
            if self.config.workers and not getattr(buffer.config, "max_age", None):
                raise GraftError(
                    "Asynchronous workers lag the learner by a version or more. To bound that, "
                    f"{type(self).__name__} needs a replay buffer with a max_age of at least 1."
                )

    def step(self) -> None:
        if not self.config.workers:
            return super().step()
        for version, rollout in self.collector.arrivals(self.module, self.version):  # type: ignore[attr-defined]
            self._lags.append(self.version - version)
            self.buffer.cut()  # Its columns need not be the last one's workers.
            self.buffer.add(self.prepare(self.learner, rollout), version=version)
        self.learn(self.learner, self.buffer)

    def metrics(self) -> dict[str, Any]:
        lags, self._lags = self._lags, []
        return super().metrics() | ({"policy_lag": max(lags)} if lags else {})
