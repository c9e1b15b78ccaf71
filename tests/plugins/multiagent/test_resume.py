"""A resumed run equals an unbroken one."""

import numpy as np
import pytest

import graftrl
from helpers import SMALL_PPO, assert_same_state
from plugins.multiagent.games import Cues, Stays, run

TIC_TAC_TOE = {"env": "pettingzoo:classic/tictactoe-v3", "env_kwargs": {"screen_height": 1}}
PPO = SMALL_PPO | {"algorithm": "ppo", "rollout_steps": 7, "steps": 112}


def joining():
    return Stays({"a_0": (1, 9), "a_1": (3, 4), "a_2": (4, 8), "b": (6, 9)})


RUNS = {
    "reference": {"algorithm": "shared-encoder-vpg", "seed": 0, "steps": 400, "episodes": 3},
    "mappo": PPO | {"env": Cues, "central_critic": True, "shared_encoder": True, "lr": "1e-2..0"},
    "continuous": PPO | {"env": "pettingzoo:mpe/simple_tag-v4", "env_kwargs": {"continuous_actions": True}},
    "joining": PPO | {"env": joining, "collector": "pettingzoo"},
    "self-play": PPO | TIC_TAC_TOE | {"pool_size": 2, "pool_every": 14, "memory": "gru", "memory_size": 4},
    "scripted": PPO | TIC_TAC_TOE | {"seats": {"player_1": "random"}},
    "dqn": TIC_TAC_TOE
    | {"algorithm": "dqn", "seed": 0, "steps": 160, "iteration_steps": 20, "learning_starts": 10, "n_step": 2}
    | {"mapping": "each", "shared_encoder": True, "batch_size": 8, "target_every": 3},
}


@pytest.mark.parametrize("name", RUNS)
def test_resuming_is_exact(name, tmp_path, notices):
    settings = RUNS[name] | {"quiet": True}
    whole = graftrl.make(**settings).train()
    graftrl.make(**settings, out=tmp_path / "run").train(until=settings["steps"] // 2)
    resumed = graftrl.load(tmp_path / "run", trust=True, quiet=True).train()
    assert_same_state(resumed.state_dict(), whole.state_dict())
    assert_same_state(resumed.history, whole.history)
    assert notices() == []


class Unseeded(Stays):
    def look(self, agents):
        return {agent: np.random.default_rng().random(1, np.float32) for agent in agents}


@pytest.mark.parametrize(("kind", "changed"), [(Unseeded, {}), (Stays, {"num_envs": 3})])
def test_episodes_that_cannot_be_replayed_start_afresh(kind, changed, tmp_path, notices):
    def env():
        return kind({"a": (1, 9), "b": (1, 9)})

    run(env, out=tmp_path / "run").train(until=1)
    resumed = graftrl.load(tmp_path / "run", env=env, quiet=True, **changed)
    assert len(notices()) == 1
    ends = resumed.collector.collect(resumed.module)["a"]["terminated"]
    assert ends.nonzero()[:, 0].unique().tolist() == [8]
