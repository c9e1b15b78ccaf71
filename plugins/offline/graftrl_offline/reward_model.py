"""The model of returns behind the doubly robust estimate. A poor one costs precision, and never adds bias."""

import numpy as np

from graftrl_offline.encoding import Encoding
from graftrl_offline.store import Columns

RIDGE = 100.0
"""Each coefficient is held to 0 as if by this many rows, since rewards are mostly noise."""
MOST_CODES, MOST_NUMBERS = 96, 128
"""It sees this many of the commonest categories, and of the numbers."""


class RewardModel:
    """Ridge regression in two stages: one fit that all actions share, then one for each on what is left."""

    def __init__(self, encoding: Encoding, rows: Columns, returns: np.ndarray) -> None:
        share = max(MOST_CODES // max(len(encoding.categories), 1), 1)
        self._codes = [np.arange(min(len(seen), share)) + 1 for seen in encoding.categories.values()]
        context, action, weight = self._context(rows["obs"]), rows["action"], rows["weight"].astype(np.float64)
        count, width = context.shape
        # Heavy rows carry no more evidence than light ones, so the weights sum to the effective number of rows.
        weight *= weight.sum() / max(np.square(weight).sum(), 1e-300)
        self._mean = (weight * returns).sum() / max(weight.sum(), 1e-300)
        shared = context
        if "per_action" in rows["obs"]:
            shared = np.hstack([context, rows["obs"]["per_action"][np.arange(count), action]])
        coefficients = _ridge(shared, returns - self._mean, weight)
        self._by_action_feature = coefficients[width:]
        left = returns - self._mean - shared @ coefficients
        self._by_context = np.tile(coefficients[:width], (len(encoding.actions), 1))
        order = np.argsort(action, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(action[order])) + 1):
            if len(own) and action[own[0]] >= 0:
                self._by_context[action[own[0]]] += _ridge(context[own], left[own], weight[own])

    def __call__(self, obs: Columns) -> np.ndarray:
        """`[rows, actions]` expected returns."""
        values: np.ndarray = self._mean + self._context(obs) @ self._by_context.T
        return values + obs["per_action"] @ self._by_action_feature if "per_action" in obs else values

    def _context(self, obs: Columns) -> np.ndarray:
        parts = [obs["categories"][:, i, None] == codes for i, codes in enumerate(self._codes)]
        parts += [obs["numbers"][:, :MOST_NUMBERS]] if "numbers" in obs else []
        return np.hstack([np.ones((len(parts[0]), 1)), *parts])


def _ridge(inputs: np.ndarray, targets: np.ndarray, weight: np.ndarray) -> np.ndarray:
    weighted = inputs.T * weight
    return np.linalg.solve(weighted @ inputs + RIDGE * np.eye(inputs.shape[1]), weighted @ targets)
