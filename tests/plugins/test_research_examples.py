import logging
import runpy
from pathlib import Path

import optuna
import torch

import graftrl
from graftrl import testing

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_curiosity_pays_for_what_is_new():
    example = runpy.run_path(str(EXAMPLES / "curiosity.py"))
    assert len((EXAMPLES / "curiosity.py").read_text().splitlines()) < 60
    assert example["train"](steps=512, quiet=True).lengths == [200] * 20
    curious = example["CuriousLearner"]
    testing.check_learner(curious, "ppo", actions=["discrete"], skip=["capture"])

    algo = graftrl.make("ppo", "MountainCar-v0", learner=curious, steps=2048, epochs=4, lr=3e-3, seed=0, quiet=True)
    rollout = algo.train().collector.collect(algo.module)
    rollout["next_obs"][0, 0] = torch.tensor([0.5, 0.07])  # At the flag, at full speed.
    bonus = algo.prepare(algo.learner, rollout)["reward"] - rollout["reward"]
    assert bonus[0, 0] == bonus.max() > 5 * bonus.median() > 0


def test_optuna_prunes_and_trials_share_one_compilation(caplog):
    example = runpy.run_path(str(EXAMPLES / "tune_with_optuna.py"))
    example["tune"](trials=1, steps=4096)
    caplog.clear()
    with caplog.at_level(logging.INFO, "graftrl"):
        study = example["tune"](trials=7, steps=4096)
    assert "compiling" not in caplog.text
    assert {trial.state for trial in study.trials} == {optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED}
