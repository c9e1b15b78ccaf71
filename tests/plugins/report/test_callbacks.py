import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import graftrl
from graftrl import GraftError
from graftrl_report import StopAfter, StopAtReturn, StopOnPlateau, TensorBoard
from helpers import Counting, small_ppo


def logged(run, name):
    return [(event.step, event.value) for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(name)]


def test_tensorboard_holds_the_metrics_once_though_a_run_goes_back_to_its_checkpoint(tmp_path):
    run = tmp_path / "run"
    small_ppo(out=run).train(until=64)
    graftrl.load(run, callbacks=[TensorBoard()], quiet=True).train(until=160)
    shutil.rmtree(sorted((run / "checkpoints").iterdir())[-1])
    history = graftrl.load(run, callbacks=[TensorBoard()], quiet=True, lr=0.1).train().history
    assert len(history) == 8
    assert logged(run, "loss") == [(line["steps"], pytest.approx(line["loss"])) for line in history]


def test_tensorboard_needs_a_folder(tmp_path):
    with pytest.raises(GraftError, match="no folder"):
        small_ppo(callbacks=[TensorBoard()]).train()
    small_ppo(callbacks=[TensorBoard(tmp_path / "tensorboard")]).train(until=64)
    assert [step for step, _ in logged(tmp_path, "loss")] == [32, 64]


def steps_with(callback, length=3, **settings):
    """Every episode returns `length`, and an iteration is 32 steps of a budget of 256."""
    return small_ppo(Counting, env_kwargs={"length": length}, callbacks=[callback], **settings).train().steps


def test_stop_at_return():
    assert steps_with(StopAtReturn(3)) == 32
    assert steps_with(StopAtReturn(3.1)) == 256
    assert steps_with(StopAtReturn(8), length=8) == 96  # Only then have ten episodes ended.
    assert steps_with(StopAtReturn(3), eval_every=128) == 128


def test_stop_on_plateau(tmp_path):
    assert steps_with(StopOnPlateau(64)) == 96
    assert steps_with(StopOnPlateau(64, metric="episodes")) == 256
    assert steps_with(StopOnPlateau(64, metric="episodes", margin=100)) == 96
    small_ppo(Counting, out=tmp_path).train(until=64)
    assert graftrl.load(tmp_path, env=Counting, callbacks=[StopOnPlateau(64)], quiet=True).train().steps == 96


def test_stop_after():
    assert steps_with(StopAfter(1e-9)) == 32
    assert steps_with(StopAfter(1e9)) == 256


def test_a_rule_that_can_never_apply_says_so(notices):
    with pytest.raises(GraftError, match="eval_every"):
        steps_with(StopAtReturn(1, metric="eval_return"))
    with pytest.raises(GraftError, match="above 0"):
        StopOnPlateau(0)
    steps_with(StopAtReturn(1, metric="entrpy"))
    assert "Did you mean 'entropy'" in notices()[0]
