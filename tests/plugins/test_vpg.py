import pytest
import torch
from gymnasium import spaces

import graftrl
from graftrl_vpg import VPGLearner
from helpers import Logits, rollout_of


def worked_loss(module=Logits, truncated=False, **settings):
    chosen = torch.tensor([0.5, 0.25, 0.8])[:, None]
    ends = {"truncated" if truncated else "terminated": [0, 0, 1]}
    obs = torch.stack([chosen, 1 - chosen], -1).log()
    rollout = rollout_of([1, 1, 1], **ends) | {"obs": obs, "next_obs": obs, "action": torch.zeros(3, 1).long()}
    learner = VPGLearner(module(graftrl.Spaces(spaces.Box(-9, 0, (2,)), spaces.Discrete(2))), **settings)
    learner.update(learner.prepare(rollout))
    return learner.metrics()


def test_the_worked_loss():
    assert worked_loss()["loss"] == pytest.approx(1.680195)


def test_the_entropy_bonus():
    # The entropies are .693147, .562335 and .500402.
    assert worked_loss(entropy=0.1)["loss"] == pytest.approx(1.680195 - 0.0585295)


def test_the_baseline_is_subtracted_and_stands_in_after_a_time_limit():
    class Valued(Logits):
        def forward(self, batch):
            return super().forward(batch) | {"value": torch.ones_like(batch["weight"])}

    # G − 1 = [1.9701, .99, 0], and after a truncation [2.940399, 1.9701, .99].
    assert worked_loss(Valued, baseline=True)["policy_loss"] == pytest.approx(0.912667)
    assert worked_loss(Valued, truncated=True, baseline=True)["policy_loss"] == pytest.approx(1.663393)
