"""Rollouts from a table of past decisions, and evaluation on the rows that were held out."""

import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from gymnasium.spaces import Discrete
from pydantic import Field

import graftrl
from graftrl import GraftError, tree
from graftrl.spaces import MASK
from graftrl_offline import cells
from graftrl_offline.columns import ColumnSettings, Names
from graftrl_offline.encoding import UNSEEN, Encoding
from graftrl_offline.log import Holdout, Log, in_episodes_with, uniform
from graftrl_offline.log_collector import LogCollector
from graftrl_offline.off_policy import evaluate_on
from graftrl_offline.policy import POLICY, encoding_of
from graftrl_offline.report import Report
from graftrl_offline.store import Columns, Store, select
from graftrl_offline.survey import survey

HIDDEN_SHARE = 0.02
"""This share of categories is trained on as if unseen, which teaches the policy what to do with a new one."""
REPORT = "ope.json"


class TableCollector(LogCollector):
    """Decisions from a CSV, Parquet or JSON Lines file, or from a data frame."""

    class Config(ColumnSettings, LogCollector.Config):
        features: Names = ()
        """The columns that the policy sees, where * is any text. Numbers are scaled, and text is categories."""
        categories: Names = ()
        """Columns that the policy sees as categories, though they may hold numbers."""
        action_features: Names = ()
        """Patterns of columns with a number for each action, where * is the action's label."""
        keep_negatives: Annotated[float, Field(gt=0, le=1)] = 1.0
        """Train on this share of the rows (or episodes) with no reward, each weighted by its inverse."""
        holdout: Annotated[float, Field(ge=0, lt=1)] = 0.2
        """The share of the log that is kept for evaluation, before any subsampling."""
        holdout_seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
        """Chooses the held-out rows. It is not the run's seed, so that runs are compared on the same ones."""
        time: str | None = None
        """A column of times or numbers. The latest rows are held out, rather than random ones."""
        time_format: str | None = None
        """How times are written, in strptime's codes, if not in ISO 8601."""
        encoding_from: Path | None = None
        """A run whose features, categories and actions to keep. init_from sets it."""

        def unused(self) -> dict[str, str]:
            unused = super().unused()
            if self.time is None:
                unused["time_format"] = "there is no time=COLUMN"
            if self.reward is None:
                unused["keep_negatives"] = "there is no reward column"
            if self.propensity is None or self.reward is None:
                reason = "held-out rows cannot be scored without propensity=COLUMN and reward=COLUMN"
                unused |= dict.fromkeys(["holdout_seed", "time", "group", *["holdout"] * bool(self.holdout)], reason)
            elif not self.holdout:
                unused |= dict.fromkeys(("holdout_seed", "time"), "nothing is held out with holdout=0")
            elif self.time is not None:
                unused["holdout_seed"] = "the latest rows are held out"
            return unused

    config: Config

    @functools.cached_property
    def _log(self) -> Log:
        config = self.config
        share = 0.0 if "holdout" in config.unused() else config.holdout
        return Log(config, Holdout(share, config.holdout_seed, config.time, config.time_format))

    @functools.cached_property
    def _parent(self) -> graftrl.Spaces | None:
        """The spaces of the run that `encoding_from` names."""
        if (run := self.config.encoding_from) is None:
            return None
        return graftrl.Spaces.parse(graftrl.open_checkpoint(run.expanduser())["spaces"])

    @functools.cached_property
    def encoding(self) -> Encoding:
        config = self.config
        if not (config.features or config.categories or config.action_features or config.encoding_from):
            graftrl.notify("no features= are given, so the policy is the same for every row.")
        if self._parent is None:
            return survey(self._log, config.features, config.categories, config.action_features)
        # The same weights under another order of categories or actions would be another policy.
        kept = encoding_of(self._parent)
        if new := [label for label in map(cells.label, config.actions) if label not in kept.action_places]:
            graftrl.notify(f"the policy keeps the actions of {config.encoding_from}, so it does not get {new[0]!r}.")
        if config.features or config.categories or config.action_features:
            asked = survey(self._log, config.features, config.categories, config.action_features)
            if any(
                getattr(asked, n).keys() != getattr(kept, n).keys() for n in ("numbers", "categories", "per_action")
            ):
                raise GraftError(f"The features are not those of {config.encoding_from}. Leave them out to use its.")
        return kept

    @property
    def spaces(self) -> graftrl.Spaces:
        config, encoding = self.config, self.encoding
        earlier = [] if self._parent is None else self._parent.extra.get("splits", [])
        extra = {
            "encoding": encoding.dump(),
            "columns": config.roles() | {"mask": config.mask},
            "fingerprint": self.fingerprint(),
            "opening": self._log.opening,
            "splits": [*earlier, [self._log.opening, repr((self._log.holdout, config.group, config.episode))]],
            "decimal": self._log.decimal,
            "gamma": self.context.gamma,
        }
        return graftrl.Spaces(encoding.space, Discrete(len(encoding.actions)), config.mask is not None, POLICY, extra)

    def fingerprint(self) -> str:
        return f"{self.store.size}-{self._log.fingerprint}"

    def load(self) -> Store:
        store = self._log.stored(self._training_rows(), np.random.default_rng(self.context.seed("shuffling")))
        if not store.size:
            raise GraftError(f"{self._log.source.name} has no row with any weight that is not held out or left out.")
        return store

    def _training_rows(self) -> Iterator[Columns]:
        share, seed = self.config.keep_negatives, self.context.seed("subsampling")
        for piece, rows, held_out in self._log.decisions(self.encoding):
            kept = ~held_out & in_episodes_with(rows["weight"] > 0, piece.first)
            if share < 1:
                rewarded = in_episodes_with(rows["reward"] != 0, piece.first)
                kept &= rewarded | (uniform(piece.episode, seed) < share)
                rows["weight"] = np.where(rewarded, rows["weight"], rows["weight"] / np.float32(share))
            yield select(rows, kept)

    def collect(self, module: graftrl.RLModule) -> graftrl.Batch:
        if module.initial_state() is not None:
            raise GraftError("A policy for a table acts on one row, so it cannot have memory.")
        return super().collect(module)

    def complete(self, rows: Columns, rng: np.random.Generator) -> Columns:
        obs = rows["obs"]
        if "categories" in obs:
            hidden = rng.random(obs["categories"].shape, np.float32) < HIDDEN_SHARE
            obs["categories"] = np.where(hidden, UNSEEN, obs["categories"]).astype(np.int64)
        if "propensity" in rows:
            rows["log_prob"] = np.log(rows["propensity"])
        # An episode's last row is its end, and stands in for the successor that no target uses.
        after = np.arange(len(rows["weight"])) + ~rows["terminated"]
        for name in [name for name in ("obs", MASK) if name in rows]:
            rows[f"next_{name}"] = tree.map(lambda column: column.take(after, 0), rows[name])
        return rows

    def evaluate(self, module: graftrl.RLModule, episodes: int = 1, deterministic: bool = True) -> Report:
        """Off-policy evaluation on all the held-out rows, whatever `episodes` is."""
        if self.config.propensity is None or self.config.reward is None:
            raise GraftError("The policy cannot be evaluated on a log without propensity=COLUMN and reward=COLUMN.")
        if not self._log.holdout.share:
            raise GraftError("With holdout=0 no rows are left to evaluate on. Use `graftrl ope` on another log.")
        encoding = encoding_of(module.spaces)
        return evaluate_on(self._log, encoding, module, deterministic, self.context.gamma, held_out=True)

    def report_held_out(self, algorithm: graftrl.Algorithm) -> None:
        """At the end of training: show the evaluation, and keep it in the run's folder."""
        logger = logging.getLogger("graftrl")
        if algorithm.folder is None and not logger.isEnabledFor(logging.INFO):
            return
        try:
            report: Any = algorithm.evaluate()
        except GraftError as error:
            logger.info("%s", graftrl.printable(str(error)))
            return
        logger.info("%s", graftrl.printable(str(report)))
        if algorithm.folder is not None:
            (algorithm.folder.path / REPORT).write_text(json.dumps({"steps": self.steps} | report.summary(), indent=2))
