"""Off-policy evaluation: what a policy would have earned, from a log of what another did."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

import graftrl
from graftrl import GraftError, tree
from graftrl.spaces import MASK
from graftrl_offline.columns import ColumnSettings
from graftrl_offline.encoding import Encoding
from graftrl_offline.estimators import Tally, episode_terms
from graftrl_offline.log import Log
from graftrl_offline.policy import SCORES_AT_ONCE, TablePolicy, encoding_of, probabilities_of
from graftrl_offline.report import Report
from graftrl_offline.reward_model import RewardModel
from graftrl_offline.store import Columns, Store, select
from graftrl_offline.survey import survey

MODEL_ROWS, MODEL_CELLS = 200_000, 20_000_000
"""The reward models are fitted on a sample of at most this many rows, and this many numbers."""
MOST_UNLOGGED = 0.01


class _Settings(ColumnSettings):
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.99


def ope(
    policy: str | Path | TablePolicy,
    data: Any,
    *,
    deterministic: bool = True,
    checkpoint: str = "last",
    trust: bool = False,
    **settings: Any,
) -> Report:
    """Estimate, from the log `data`, the value of a saved run, a loaded policy, or "uniform".

    `settings` name the log's columns as in training; a run supplies its own. The run's greedy policy is scored,
    or without `deterministic` the one that samples.
    """
    settings = {name.lower().replace("-", "_").removeprefix("collector."): value for name, value in settings.items()}
    if policy == "uniform":
        # They may be left in from a training command. The reward model is then the better for them.
        seen = [_names(settings.pop(name, ())) for name in ("features", "categories", "action_features")]
        columns = _columns({}, settings, data)
        log = Log(columns)
        return evaluate_on(log, survey(log, *seen), None, False, columns.gamma)

    if not isinstance(policy, TablePolicy):
        own = {name: settings.pop(name) for name in ("module", "encoder", "temperature", "device") if name in settings}
        settings.setdefault(
            "gamma", graftrl.open_checkpoint(Path(policy).expanduser(), checkpoint)["settings"]["gamma"]
        )
        policy = graftrl.load_policy(policy, checkpoint, trust=trust, **own)
    module = policy.module
    encoding = encoding_of(module.spaces)
    settings.setdefault("gamma", module.spaces.extra.get("gamma", 0.99))
    for name in ("features", "categories", "action_features", "actions"):
        if name in settings:
            raise GraftError(f"The setting {name!r} would have no effect: the run supplies its own.")
    columns = _columns(module.spaces.extra["columns"], settings, data)
    return evaluate_on(Log(columns), encoding, module, deterministic, columns.gamma)


def _columns(inherited: dict[str, Any], given: dict[str, Any], data: Any) -> _Settings:
    columns = _Settings.checked(inherited | given | {"data": data})
    for name, reason in columns.unused().items():
        if name in given:
            raise GraftError(f"The setting {name!r} would have no effect: {reason}.")
    return columns


def _names(written: Any) -> tuple[str, ...]:
    return _Settings.checked({"data": "", "actions": written}).actions


def evaluate_on(
    log: Log,
    encoding: Encoding,
    module: graftrl.RLModule | None,
    deterministic: bool,
    gamma: float,
    held_out: bool = False,
) -> Report:
    """Score a module, or with None the uniform policy, on the whole log or on its held-out rows."""
    columns = log.columns
    if columns.propensity is None or columns.reward is None:
        raise GraftError("Off-policy evaluation needs the columns propensity=COLUMN and reward=COLUMN.")
    logged = np.zeros(len(encoding.actions) + 1, bool)  # The last is for actions that the policy does not have.

    def parts() -> Iterator[Columns]:
        for piece, rows, is_held_out in log.decisions(encoding, any_action=True):
            if columns.weight is not None:
                same = rows["weight"] == piece.at_first(rows["weight"])
                piece.block.require(same, columns.weight, "evaluation needs one weight for a whole episode")
            logged[rows["action"]] = True
            wanted = (rows["weight"] > 0) & (is_held_out | (not held_out))
            yield select(rows | {"group": piece.group}, wanted)

    tally, unlogged, total = Tally(), 0.0, 0.0
    with contextlib.closing(log.stored(parts(), np.random.default_rng(0))) as store:
        if not store.size:
            raise GraftError(f"{log.source.name} has no {'held-out ' * held_out}row with any weight to evaluate on.")
        models = _reward_models(store, encoding, gamma)
        for rows in _passing(store, encoding):
            chances = _chances(module, rows, len(encoding.actions), deterministic)
            values = np.empty_like(chances)
            for half, model in enumerate(models):
                own = rows["group"] % 2 == half
                values[own] = model(select(rows["obs"], own))
            taken, first = (np.arange(len(chances)), rows["action"]), np.roll(rows["terminated"], 1)
            ratio = np.where(rows["action"] >= 0, chances[taken], 0) / rows["propensity"]
            terms = episode_terms(first, ratio, rows["reward"], values[taken], (chances * values).sum(1), gamma)
            tally.add(terms, rows["weight"][first], None if columns.group is None else rows["group"][first])
            unlogged += rows["weight"] @ chances[:, ~logged[:-1]].sum(1)
            total += rows["weight"].sum(dtype=np.float64)

    doubts = [] if module is None else _doubts_of_overlap(log, module.spaces.extra, held_out)
    if unlogged > MOST_UNLOGGED * total:
        doubts.append(f"{unlogged / total:.0%} of the policy's choices are actions that the log never shows")
    if logged[-1]:
        graftrl.notify(f"{log.source.name} has actions that the policy does not know. It gives them probability 0.")
    sample = f"{store.size:,} {'held-out ' * held_out}rows"
    if columns.episode is not None:
        sample += f" in {tally.episodes:,} episodes, with gamma={gamma:g}"
    policy = "uniform" if module is None else "greedy" if deterministic else "stochastic"
    return Report.of(tally, doubts, policy=policy, sample=sample, rows=store.size)


def _doubts_of_overlap(log: Log, trained: dict[str, Any], held_out: bool) -> list[str]:
    splits = {split for opening, split in trained.get("splits", []) if opening == log.opening}
    if not splits and log.opening != trained["opening"] and not held_out:
        return []
    if held_out and len(splits) > 1:
        return ["init_from's run was trained on this log with another holdout, so it may have seen these rows"]
    if not held_out:
        return ["the policy was trained on this log, which flatters it; `graftrl eval` uses only the held-out rows"]
    if log.fingerprint != trained["fingerprint"].partition("-")[2]:
        return ["the log or its split is not as it was in training, so these rows may have been trained on"]
    return []


def _passing(store: Store, encoding: Encoding) -> Iterator[Columns]:
    size = min(max(4 * SCORES_AT_ONCE // len(encoding.actions), 1), 50_000)
    return map(store.read, store.plan(np.random.default_rng(0), size))


def _chances(module: graftrl.RLModule | None, rows: Columns, actions: int, deterministic: bool) -> np.ndarray:
    if module is not None:
        return probabilities_of(module.eval(), {n: rows[n] for n in ("obs", MASK) if n in rows}, deterministic)
    allowed = rows[MASK] if MASK in rows else np.ones((len(rows["action"]), actions))
    shares: np.ndarray = allowed / allowed.sum(1, keepdims=True)
    return shares


def _reward_models(store: Store, encoding: Encoding, gamma: float) -> list[RewardModel]:
    """One for each half of the groups, fitted on the other half, so that no row is scored by a model that saw it."""
    parts = _passing(store, encoding)
    opening = next(parts)
    cells = sum(column.size for column in tree.leaves(opening))
    more = min(MODEL_ROWS // len(opening["action"]), MODEL_CELLS // cells)
    rows = tree.gather(np.concatenate, [opening, *itertools.islice(parts, max(more - 1, 0))])
    steps = {name: torch.from_numpy(rows[name]) for name in ("reward", "terminated", "truncated")}
    returns = graftrl.returns.discounted(steps | {"valid": ~steps["truncated"]}, gamma).double().numpy()
    others = [rows["group"] % 2 != half for half in (0, 1)]
    return [RewardModel(encoding, select(rows, other), returns[other]) for other in others]
