"""What an off-policy evaluation found, and whether the log can bear a conclusion."""

import dataclasses
import math
from typing import Any, Self

import graftrl
from graftrl_offline.estimators import Tally

Z = 1.959964
LEAST_ESS, LEAST_REWARDS, LEAST_UNITS = 50, 20, 30
"""Below these, the normal approximation behind the intervals does not hold."""
NAMES = {"ips": "IPS", "snips": "self-normalised IPS", "dr": "doubly robust", "logged": "logging policy"}


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    """The standard error."""

    @property
    def low(self) -> float:
        """With `high`, the 95% confidence interval."""
        return self.value - Z * self.error

    @property
    def high(self) -> float:
        return self.value + Z * self.error

    def __format__(self, sign: str) -> str:
        if math.isnan(self.value):
            return "undefined"
        return f"{self.value:{sign}.4g}" + f" [{self.low:{sign}.4g}, {self.high:{sign}.4g}]" * (self.error >= 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report(graftrl.Evaluation):
    """Estimates of the mean reward of a row, or discounted return of an episode. `mean` is the doubly robust one."""

    returns: list[float] = dataclasses.field(default_factory=list, repr=False)
    lengths: list[int] = dataclasses.field(default_factory=list, repr=False)
    policy: str
    """greedy, stochastic or uniform."""
    sample: str
    """What it was scored on, in words."""
    rows: int
    ips: Estimate
    snips: Estimate
    dr: Estimate
    logged: Estimate
    """The logging policy's own value."""
    differences: dict[str, Estimate]
    """Of each estimate from `logged`, paired on the same rows."""
    ess: float
    mean_ratio: float
    doubts: list[str]
    """Why the log cannot support a conclusion, if it cannot."""

    @classmethod
    def of(cls, tally: Tally, doubts: list[str], **facts: Any) -> Self:
        ratio = Estimate(*tally.estimate("mean_ratio"))
        checks = {
            f"the effective sample size is only {tally.ess:.1f}": tally.ess < LEAST_ESS,
            f"the estimates rest on about {tally.rewarded_ess:.0f} rewards": tally.rewarded_ess < LEAST_REWARDS,
            f"the log has only {tally.units} independent rows, episodes or groups": tally.units < LEAST_UNITS,
            f"the mean of π/b is {ratio.value:.3g} and should be 1, so the policy takes actions that the logging "
            "policy would not, or propensities or weights are wrong": abs(ratio.value - 1)
            > max(3.3 * ratio.error, 0.01),
        }
        estimates: dict[str, Any] = {name: Estimate(*tally.estimate(name)) for name in NAMES}
        return cls(
            **estimates,
            differences={name: Estimate(*tally.estimate(name, "logged")) for name in NAMES if name != "logged"},
            ess=tally.ess,
            mean_ratio=ratio.value,
            doubts=[*doubts, *(doubt for doubt, holds in checks.items() if holds)],
            **facts,
        )

    @property
    def mean(self) -> float:
        return self.dr.value

    @property
    def std(self) -> float:
        """The standard error of `mean`."""
        return self.dr.error

    @property
    def verdict(self) -> str:
        """better, worse or inconclusive, against the logging policy, by the doubly robust difference."""
        gain = self.differences["dr"]
        rounding = 1e-6 * abs(self.logged.value)  # Propensities are held as float32.
        if self.doubts or not (gain.low > rounding or gain.high < -rounding):
            return "inconclusive"
        return "better" if gain.value > 0 else "worse"

    def summary(self) -> dict[str, Any]:
        def plain(number: float) -> float | None:
            return number if math.isfinite(number) else None

        def interval(estimate: Estimate) -> list[float | None]:
            return [plain(estimate.low), plain(estimate.high)]

        return {
            **{name: plain(getattr(self, name).value) for name in NAMES},
            "ess": self.ess,
            "intervals": {name: interval(getattr(self, name)) for name in NAMES},
            "differences": {n: {"value": plain(e.value), "interval": interval(e)} for n, e in self.differences.items()},
            "mean": plain(self.mean),
            **{name: getattr(self, name) for name in ("mean_ratio", "policy", "rows", "verdict", "doubts")},
        }

    def __str__(self) -> str:
        lines = [
            f"Off-policy evaluation of the {self.policy} policy on {self.sample}",
            f"  {'':<21}{'value [95% interval]':<35}difference from the logging policy",
        ]
        for name, title in NAMES.items():
            gain = f"{self.differences[name]:+}" if name in self.differences else ""
            lines.append(f"  {title:<21}{format(getattr(self, name)):<34} {gain}".rstrip())
        lines.append(f"  effective sample size {self.ess:,.2f}")
        if self.doubts:
            lines += ["The data cannot support a conclusion:", *(f"  - {doubt}" for doubt in self.doubts)]
        elif self.verdict == "inconclusive":
            lines.append("The data cannot support a conclusion: the doubly robust difference may well be 0.")
        else:
            lines.append(f"The policy is {self.verdict} than the logging policy, with 95% confidence.")
        return "\n".join(lines)
