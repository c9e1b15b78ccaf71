"""IPS, self-normalised IPS and doubly robust estimates, with standard errors that take weights for sampling weights.

With w an episode's weight, ρ_t the product of π/b up to step t, and q and v the reward model's values of the
action that was taken and of the policy (Precup et al., 2000; Dudík et al., 2011; Jiang and Li, 2016):

    IPS    = Σ w·Σ_t γ^t·ρ_t·r_t / Σ w
    SNIPS  = Σ w·ρ_last·G / Σ w·ρ_last
    DR     = Σ w·Σ_t γ^t·(ρ_t·(r_t − q_t) + ρ_{t−1}·v_t) / Σ w

Each is a ratio of sums over independent units, so the delta method gives its variance, and that of a difference.
"""

import math

import numpy as np

TERMS = ("one", "ratio", "ratio_return", "ips", "dr", "return")
RATIOS = {
    "ips": ("ips", "one"),
    "snips": ("ratio_return", "ratio"),
    "dr": ("dr", "one"),
    "logged": ("return", "one"),
    "mean_ratio": ("ratio", "one"),
}
BUCKETS = 8191
"""Groups are hashed into this many units, which stay independent and bound the memory."""
LARGEST_LOG_RATIO = 120.0


def episode_terms(
    first: np.ndarray, ratio: np.ndarray, reward: np.ndarray, q: np.ndarray, v: np.ndarray, gamma: float
) -> np.ndarray:
    """`[episodes, TERMS]`, from rows of whole episodes that lie end to end, each begun where `first` is true."""
    starts, episode = np.flatnonzero(first), first.cumsum() - 1

    def running(values: np.ndarray) -> np.ndarray:
        sums = values.cumsum()
        within: np.ndarray = sums - (sums - values)[starts][episode]
        return within

    product = ratio
    if not first.all():
        logs = running(np.log(np.where(ratio > 0, ratio, 1))).clip(max=LARGEST_LOG_RATIO)
        product = np.where(running((ratio == 0).astype(int)) > 0, 0, np.exp(logs))
    before = np.where(first, 1, np.roll(product, 1))
    discount = gamma ** (np.arange(len(first)) - starts[episode])
    per_step = np.stack([product * reward, product * (reward - q) + before * v, reward], 1) * discount[:, None]
    ips, dr, returns = np.add.reduceat(per_step, starts).T
    last = product[np.roll(first, -1)]
    return np.stack([np.ones(len(starts)), last, last * returns, ips, dr, returns], 1)


class Tally:
    """The sums and products of weighted terms: all that the estimates need, in constant memory."""

    def __init__(self) -> None:
        self.episodes = 0
        self._sums, self._products = np.zeros(len(TERMS)), np.zeros((len(TERMS), len(TERMS)))
        self._rewarded = 0.0
        self._groups = np.zeros((BUCKETS, len(TERMS)))

    def add(self, terms: np.ndarray, weight: np.ndarray, group: np.ndarray | None = None) -> None:
        weighted = terms * weight[:, None]
        self.episodes += int(np.count_nonzero(weight))
        self._sums += weighted.sum(0)
        self._products += weighted.T @ weighted
        self._rewarded += np.abs(weighted[:, TERMS.index("ratio_return")]).sum()
        if group is not None:
            np.add.at(self._groups, (group % BUCKETS).astype(np.int64), weighted)

    @property
    def units(self) -> int:
        """How many independent things were seen: groups, or else episodes."""
        return int(np.count_nonzero(self._groups[:, 0])) or self.episodes

    @property
    def ess(self) -> float:
        """The effective sample size, (Σ wρ)² / Σ (wρ)²."""
        return self._effective(self._sums[TERMS.index("ratio")], "ratio")

    @property
    def rewarded_ess(self) -> float:
        """The same of the terms wρ·|G|: how many rewards the estimates rest on."""
        return self._effective(self._rewarded, "ratio_return")

    def _effective(self, total: float, term: str) -> float:
        squares = self._products[TERMS.index(term), TERMS.index(term)]
        return float(total**2 / squares) if squares else 0.0

    def estimate(self, name: str, minus: str | None = None) -> tuple[float, float]:
        """One of `RATIOS`, or its paired difference from another, and the standard error. NaN where there is none."""
        value, gradient = self._ratio(name)
        if minus is not None:
            other, its_gradient = self._ratio(minus)
            value, gradient = value - other, gradient - its_gradient
        products = self._groups.T @ self._groups if self._groups.any() else self._products
        if self.units < 2 or math.isnan(value):
            return value, math.nan
        return value, math.sqrt(max(gradient @ products @ gradient, 0) * self.units / (self.units - 1))

    def _ratio(self, name: str) -> tuple[float, np.ndarray]:
        above, below = np.eye(len(TERMS))[[TERMS.index(term) for term in RATIOS[name]]]
        if not (total := self._sums @ below):
            return math.nan, above
        value = float(self._sums @ above / total)
        return value, (above - value * below) / total
