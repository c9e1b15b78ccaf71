import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import graftrl
from graftrl_ppo import PPOLearner
from helpers import VECTOR, Logits, small_ppo


class Valued(Logits):
    def setup(self):
        super().setup()
        self.value = torch.nn.Parameter(torch.tensor(50.0))

    def forward(self, batch):
        return super().forward(batch) | {"value": self.value.expand_as(batch["weight"])}


def updated(ratio, advantage, returns=50.0, **settings):
    """A learner after one update of a uniform policy over two actions, whose value was 0 and is now 50."""
    module = Valued(graftrl.Spaces(spaces.Box(0, 1, (2,)), spaces.Discrete(2)))
    learner, count = PPOLearner(module, **settings), len(ratio)
    batch = {"obs": torch.zeros(count, 2), "action": torch.zeros(count).long(), "weight": torch.ones(count)}
    batch |= {"log_prob": (0.5 / torch.tensor(ratio)).log(), "advantage": torch.tensor(advantage)}
    learner.update(batch | {"value": torch.zeros(count), "returns": torch.full((count,), returns)})
    return learner


def test_the_worked_loss():
    # The objectives are min(1.5, 1.2), min(.5, .8), min(−1.5, −1.2) and min(−.5, −.8).
    metrics = updated([1.5, 0.5, 1.5, 0.5], [1.0, 1, -1, -1], returns=52.0, entropy=0.1).metrics()
    assert metrics["policy_loss"] == pytest.approx(0.15)
    assert metrics["loss"] == pytest.approx(0.15 + 0.5 * 4 - 0.1 * math.log(2))
    assert metrics["kl"] == pytest.approx(-math.log(0.75) / 2)
    assert metrics["clip_fraction"] == 1


@pytest.mark.parametrize(
    ("ratio", "advantage", "gradient"), [(1.0, 1.0, -0.5), (1.5, 1.0, 0), (0.5, 1.0, -0.25), (0.5, -1.0, 0)]
)
def test_clipping_stops_the_gradient_in_one_direction_only(ratio, advantage, gradient):
    assert updated([ratio], [advantage], max_grad_norm=None).module.bias.grad[0].item() == pytest.approx(gradient)


def test_the_critic_is_not_clipped_by_default():
    assert updated([1.0], [0.0], returns=1000.0).module.value.grad < 0
    assert updated([1.0], [0.0], returns=1000.0, value_clip=0.2).module.value.grad == 0


def test_the_kl_stop_ends_an_iterations_updates():
    assert small_ppo(lr=0.05, epochs=20).train(until=1).learner.updates == 40
    assert 2 <= small_ppo(lr=0.05, epochs=20, target_kl=1e-3).train(until=1).learner.updates < 10


def learned(env, steps, **settings):
    chosen = {"seed": 0, "quiet": True, "rollout_steps": 32, "batch_size": 128, "epochs": 4, "lr": 3e-3} | settings
    with graftrl.make("ppo", env, steps=steps, **chosen) as algo:
        return algo.train().evaluate(100).mean


def test_it_learns_cartpole():
    assert learned("CartPole-v1", 25_000, lr="3e-3..0") > 300


class Recall(gymnasium.Env):
    """Shows one of three cues, then nothing. At the fourth step, naming the cue scores 1."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(3), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return 3, float(self.t == 4 and action == self.cue), self.t == 4, False, {}


@pytest.mark.parametrize(("memory", "least", "most"), [("lstm", 0.95, 1), ("gru", 0.95, 1), (None, 0, 0.5)])
def test_only_memory_solves_a_memory_task(memory, least, most):
    assert least <= learned(Recall, 10_000, memory=memory, lr=1e-3, entropy=0.02) <= most


class MaskedRecall(Recall):
    """The cue is in a Dict beside noise, and a fourth action that the mask forbids would be fatal."""

    observation_space = spaces.Dict(cue=spaces.Discrete(4), more=spaces.Tuple([VECTOR, spaces.MultiBinary(2)]))
    action_space = spaces.Discrete(4)

    def action_masks(self):
        return [True, True, True, False]

    def dressed(self, cue):
        return {"cue": cue, "more": (np.float32([self.np_random.normal()]), np.int8([0, 1]))}

    def reset(self, **keywords):
        return self.dressed(super().reset(**keywords)[0]), {}

    def step(self, action):
        assert action != 3
        cue, *rest = super().step(action)
        return self.dressed(cue), *rest


def test_it_learns_with_dict_observations_a_mask_and_an_lstm_at_once():
    assert learned(MaskedRecall, 10_000, memory="lstm", lr=1e-3, entropy=0.02) >= 0.95


class Quadrants(gymnasium.Env):
    """A bright square lies somewhere in one quarter of a noisy picture. Naming the quarter scores 1."""

    observation_space, action_space = spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture, self.quarter = (
            self.np_random.integers(40, size=(40, 40, 3), dtype=np.uint8),
            self.np_random.integers(4),
        )
        top, left = 20 * np.array(divmod(self.quarter, 2)) + self.np_random.integers(10, size=2)
        self.picture[top : top + 10, left : left + 10] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.quarter), True, False, {}


def test_it_learns_from_images():
    assert learned(Quadrants, 3000, lr=5e-4) >= 0.9


class Aim(gymnasium.Env):
    """Push a lever from 10 to 20 as far as the observation says, and pick the button that matches its sign."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict(lever=spaces.Box(10, 20, (1,)), button=spaces.Discrete(2, start=5))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        miss = abs(action["lever"][0] - (15 + 4 * self.goal[0])) / 4
        return self.goal, float(action["button"] == 5 + (self.goal[0] > 0)) - miss, True, False, {}


def test_it_learns_mixed_actions():
    assert learned(Aim, 10_000) >= 0.8


def test_continuous_actions_start_with_the_deviation_asked_for():
    module = graftrl.make("ppo", "Pendulum-v1", initial_std=0.5).module
    assert module({"obs": torch.zeros(1, 3)})["dist"].std.item() == pytest.approx(0.5)
    with pytest.raises(graftrl.GraftError, match="no action is continuous"):
        graftrl.make("ppo", "CartPole-v1", initial_std=0.5)
