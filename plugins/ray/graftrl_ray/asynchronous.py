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
        self._buffers = list(getattr(self.buffer, "members", {"": self.buffer}).values())
        for buffer in self._buffers:
            if self.config.workers and not getattr(buffer.config, "max_age", None):
                raise GraftError(
                    "Asynchronous workers lag the learner by a version or more. To bound that, "
                    f"{type(self).__name__} needs a replay buffer with a max_age of at least 1."
                )

    def step(self) -> None:
        if self.config.workers:
            self._learn_from_arrivals()
        else:
            super().step()
        self._check_fills()

    def _learn_from_arrivals(self) -> None:
        for version, rollout in self.collector.arrivals(self.module, self.version):  # type: ignore[attr-defined]
            self._lags.append(self.version - version)
            self.buffer.cut()  # Its columns need not be the last one's workers.
            self.buffer.add(self.prepare(self.learner, rollout), version=version)
        self.learn(self.learner, self.buffer)

    def _check_fills(self) -> None:
        """Refuse a run whose rows grow too old before there are enough for a batch."""
        for buffer in self._buffers:
            age = getattr(buffer.config, "max_age", None)
            if age is None or self.version <= age + 1 or len(buffer) >= buffer.config.batch_size:
                return
        if not self.learner.has_updated:
            raise GraftError(
                f"max_age={age} keeps too few rows for batch_size={buffer.config.batch_size:,}, so nothing is learnt. "
                "Raise num_envs, rollout_steps or max_age, or lower batch_size."
            )

    def metrics(self) -> dict[str, Any]:
        lags, self._lags = self._lags, []
        return super().metrics() | ({"policy_lag": max(lags)} if lags else {})
