import runpy
from pathlib import Path

import optuna

from graftrl import testing
from graftrl.capture import compiler

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_curiosity_finds_the_end_of_the_path():
    example = runpy.run_path(str(EXAMPLES / "curiosity.py"))
    assert len((EXAMPLES / "curiosity.py").read_text().splitlines()) < 60
    testing.check_learner(example["CuriousLearner"], "ppo", actions=["discrete"], skip=["capture"])
    assert example["train"](quiet=True).mean > 0.5  # Without the bonus it is 0.


def test_optuna_prunes_and_trials_share_one_compilation(monkeypatch):
    loaded, load = [], compiler._load
    monkeypatch.setattr(compiler, "_load", lambda path: loaded.append(path) or load(path))
    study = runpy.run_path(str(EXAMPLES / "tune_with_optuna.py"))["tune"](trials=7, steps=4096)
    assert (len(loaded), len(set(loaded))) == (14, 2)  # Each trial has the same update and the same acting step.
    assert {trial.state for trial in study.trials} == {optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED}
