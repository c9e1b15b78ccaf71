import math

import gymnasium
import hypothesis
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import strategies

import graftrl
from graftrl_reinforce import ReinforceLearner, TemperedActorCritic
from helpers import Logits, rollout_of

SPACES = graftrl.Spaces(spaces.Box(-9, 0, (2,)), spaces.Discrete(2))
RAW = {"centre_returns": False, "scale_returns": False}


class Valued(Logits):
    def setup(self):
        super().setup()
        self.value = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, batch):
        return super().forward(batch) | {"value": self.value.expand_as(batch["weight"])}


def rows(reward=(1, 0, 0), weight=(1, 2, 2), chosen=(0.5, 0.25, 0.8), logged=(0.25, 0.25, 1), **ends):
    chosen, weight, logged = (torch.tensor(column).float()[:, None] for column in (chosen, weight, logged))
    obs = torch.stack([chosen, 1 - chosen], -1).log()
    action = torch.zeros(len(reward), 1).long()
    columns = {"obs": obs, "next_obs": obs, "action": action, "weight": weight, "log_prob": logged.log()}
    return rollout_of(reward, **ends) | columns


def learner_of(gamma=0.0, **settings):
    return ReinforceLearner(Valued(SPACES), graftrl.Context(gamma), **settings)


def metrics_of(rollout, **settings):
    learner = learner_of(**settings)
    with torch.no_grad():
        prepared = learner.prepare(rollout)
    learner.update(prepared)
    return learner.metrics() | {"advantage": prepared["advantage"].flatten().tolist()}


@pytest.mark.parametrize(
    ("settings", "advantage", "loss"),
    [
        (RAW, [1, 0, 0], 0.138629),
        ({"scale_returns": False}, [0.8, -0.2, -0.2], -0.017851),
        ({}, [2, -0.5, -0.5], -0.044629),
        ({"off_policy": True}, [2, -0.5, -0.5], -0.44),
        ({"off_policy": True, "ratio_cap": 1.5}, [2, -0.5, -0.5], -0.24),
        ({"centre_returns": False}, [2.5, 0, 0], 2.5 * math.log(2) / 5),
        ({"floor_returns": True}, [2, 0, 0], 2 * math.log(2) / 5),
        (RAW | {"reward_clip": 0.5}, [0.5, 0, 0], 0.138629 / 2),
        # The policy's part is (.5·ln 2 − ln 4 − ln 1.25) / 5, and the value's .5·.5².
        (RAW | {"baseline": True}, [0.5, -0.5, -0.5], -0.252573 + 0.125),
    ],
)
def test_the_worked_losses(settings, advantage, loss):
    metrics = metrics_of(rows(), **settings)
    assert metrics["advantage"] == pytest.approx(advantage, abs=1e-6)
    assert metrics["loss"] == pytest.approx(loss, abs=1e-6)


def test_propensities_turn_the_correction_on_and_the_logged_ratio_is_weighted():
    logged = rows() | {"propensity": rows()["log_prob"].exp()}
    assert metrics_of(logged)["loss"] == pytest.approx(-0.44)
    assert metrics_of(logged)["ratio"] == pytest.approx((2 + 2 * 1 + 2 * 0.8) / 5)
    assert metrics_of(logged, off_policy=False)["loss"] == pytest.approx(-0.044629, abs=1e-6)


@hypothesis.given(
    strategies.fixed_dictionaries(
        dict.fromkeys(
            ["baseline", "centre_returns", "scale_returns", "floor_returns", "off_policy"], strategies.booleans()
        )
    )
)
def test_a_weight_of_two_equals_the_row_twice_at_any_scale(settings):
    def step(rollout):
        learner = learner_of(**settings)
        with torch.no_grad():
            prepared = learner.prepare(rollout)
        learner.update(prepared)
        return [learner.metrics()["loss"], *learner.module.bias.grad.tolist()]

    repeated = rows((1, 0, 0, 0, 0), (1,) * 5, (0.5, 0.25, 0.25, 0.8, 0.8), (0.25, 0.25, 0.25, 1, 1))
    assert step(rows()) == pytest.approx(step(repeated), abs=1e-6)
    assert step(rows(weight=(100, 200, 200))) == pytest.approx(step(repeated), abs=1e-6)


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("rollout", [rows([0.35], [3], [0.5], [0.5]), rows(reward=[0.35] * 3)])
def test_one_row_or_constant_returns_are_not_scaled_up(rollout, centre):
    metrics = metrics_of(rollout, centre_returns=centre)
    assert metrics["advantage"] == pytest.approx([0 if centre else 0.35] * len(rollout["reward"]))
    assert math.isfinite(metrics["loss"])


def test_returns_stop_at_ends_and_pass_through_a_row_without_weight():
    rollout = rows((1, 1, 100), weight=(1, 0, 1), terminated=[0, 1, 1])
    assert metrics_of(rollout, gamma=0.5, **RAW)["advantage"] == [1.5, 1, 100]


@pytest.mark.parametrize(
    ("weight", "message"),
    [((1, -1, 1), "one is -"), ((1, math.nan, 1), "one is nan"), ((1, math.inf, 1), "is inf"), ((0, 0, 0), "Every")],
)
def test_bad_weights_are_refused(weight, message):
    with pytest.raises(graftrl.GraftError, match=message):
        metrics_of(rows(weight=weight))
    with pytest.raises(graftrl.GraftError, match=message):
        metrics_of(rows(), weight_fn=lambda rollout: np.array(weight)[:, None])


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(graftrl.GraftError, match=r"weight_fn gave shape \[3\]"):
        metrics_of(rows(), weight_fn=lambda rollout: torch.ones(3))
    with pytest.raises(graftrl.GraftError, match=r"ratio_cap.*no effect"):
        metrics_of(rows(), ratio_cap=2)
    with pytest.raises(graftrl.GraftError, match="continuous actions"):
        graftrl.make("reinforce", "Pendulum-v1", temperature=2)


def test_the_temperature_divides_logits_under_a_mask():
    module = TemperedActorCritic(graftrl.Spaces(SPACES.observation, spaces.Discrete(3)), temperature=0.5)
    batch = {"action_mask": torch.tensor([[True, True, False]])}
    dist = module.distribution(torch.tensor([[0, math.log(3), 50]]), batch)
    assert dist.probs[0].tolist() == pytest.approx([0.1, 0.9, 0])


class HiddenKinds(gymnasium.Env):
    """Action 0 pays on four steps in five. Action 1 pays on the others, which weigh 20 times as much."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"action_mask": np.array([1, 1, 0])}

    def step(self, action):
        assert action != 2
        rare = self.np_random.random() < 0.2
        return 0, float(action == rare), True, False, {"weight": 20 if rare else 1, "rare": rare}


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({}, 0),
        ({"info_columns": "weight"}, 1),
        ({"info_columns": "rare", "weight_fn": lambda rollout: 1 + 19 * rollout["rare"]}, 1),
    ],
)
def test_online_weights_decide_what_is_learned(settings, best):
    with graftrl.make("reinforce", HiddenKinds, steps=1500, episodes=50, seed=0, quiet=True, **settings) as run:
        assert graftrl.Policy(run.train().module).act(0, mask=[1, 1, 0]) == best


def test_it_learns_cartpole_with_its_defaults():
    with graftrl.make("reinforce", "CartPole-v1", steps=60_000, seed=0, quiet=True) as run:
        assert run.train().evaluate(10).mean > 150
