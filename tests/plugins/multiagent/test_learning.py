"""Whole algorithms, judged by what they learn."""

import re
import runpy
from pathlib import Path

import pytest
from pettingzoo.utils.env_logger import EnvLogger

import graftrl
from plugins.multiagent.games import Cues

EXAMPLES = Path(__file__).parents[3] / "examples"
PPO = {"algorithm": "ppo", "steps": 1024, "rollout_steps": 16, "epochs": 4, "lr": 3e-3}
DQN = {"algorithm": "dqn", "steps": 1000, "learning_starts": 100, "gamma": 0.5, "lr": 3e-3}
RUNS = {
    "independent PPO": PPO,
    "MAPPO with a shared encoder": PPO | {"central_critic": True, "shared_encoder": True},
    "DQN with a shared encoder": DQN | {"shared_encoder": True},
    "DQN beside PPO": PPO | {"gamma": 0.5, "policies.contrary": {"algorithm": "dqn", "learning_starts": 100}},
    "reference": {"algorithm": "shared-encoder-vpg", "steps": 1500, "gamma": 0.5, "mapping": "prefix"},
}


@pytest.mark.parametrize("name", RUNS)
def test_agents_with_opposite_tasks_and_different_spaces_all_learn(name):
    agents = ["same_0", "same_1", "contrary_0", "wide_masked_0"]
    algo = graftrl.make(env=Cues, env_kwargs={"agents": agents}, seed=0, quiet=True, **RUNS[name]).train()
    assert algo.evaluate(4).policies == {name: [5] * 4 for name in ("same", "contrary", "wide_masked")}


def test_the_shared_encoder_example_learns(capsys):
    runpy.run_path(str(EXAMPLES / "shared_encoder.py"), run_name="__main__")
    score = re.search(r"Mean return ([\d,.]+)", capsys.readouterr().out)[1]
    assert float(score.replace(",", "")) > 150  # At random it is about 45.


def test_the_self_play_example_seldom_loses_and_never_moves_illegally(capsys, monkeypatch):
    illegal = []
    # The env ends a game at an illegal move, and this is how it tells.
    monkeypatch.setattr(EnvLogger, "warn_on_illegal_move", lambda: illegal.append(1))
    runpy.run_path(str(EXAMPLES / "self_play.py"), run_name="__main__")
    first, second = map(int, re.findall(r"lost (\d+)", capsys.readouterr().out))
    assert not illegal
    assert first < 20  # Of 400. A random player loses 115 moving first, and 234 moving second.
    assert second < 60
