"""The return and length so far of each env's episode."""

import numpy as np

STEPS_HELD = 256


class Scores:
    """Steps are added up when the totals are needed, which costs less than adding each between env steps."""

    def __init__(self, returns: np.ndarray, lengths: np.ndarray) -> None:
        self._returns, self._lengths = returns, lengths
        self._held: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, reward: np.ndarray, valid: np.ndarray) -> None:
        self._held.append((reward, valid))
        if len(self._held) == STEPS_HELD:
            self.totals()

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        for reward, valid in self._held:  # In order, so that replaying an episode gives the very same sum.
            self._returns += reward
            self._lengths += valid
        self._held.clear()
        return self._returns, self._lengths

    def end(self, ended: np.ndarray) -> list[tuple[float, int]]:
        """The return and length of each episode that has `ended`. Its env starts again from 0."""
        returns, lengths = self.totals()
        places = ended.nonzero()[0]
        found = list(zip(returns[places].tolist(), lengths[places].tolist(), strict=True))
        returns[places] = lengths[places] = 0
        return found
