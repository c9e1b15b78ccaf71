import math

import pytest
import torch

import graftrl
from graftrl_text import CausalLM, GRPOLearner, losses


class Given(CausalLM):
    """Its log-probabilities are its parameter, and its micro-batches are of `generation_batch_size` rows."""

    def setup(self):
        self.log_prob = torch.nn.Parameter(torch.zeros(2, 3))

    def forward(self, batch):
        return {"log_prob": self.log_prob[batch["row"]]}

    def micro_batches(self, batch):
        size = self.config.generation_batch_size
        return [slice(start, start + size) for start in range(0, 2, size)]


def loss_of(probability, old, sampled, advantage, rows_at_a_time=2, **settings):
    """The logged loss and the gradient of one update. The reference is the old policy."""
    module = Given(model="given", max_reply_tokens=3, generation_batch_size=rows_at_a_time)
    module.log_prob.data = torch.tensor(old).log()
    learner = GRPOLearner(module, max_grad_norm=None, **settings)
    rollout = {"sampled": torch.tensor(sampled).bool()[:, None], "reward": torch.ones(2, 1), "weight": torch.ones(2, 1)}
    with torch.no_grad():
        batch = graftrl.tree.map(lambda column: column[:, 0], learner.prepare(rollout))
    module.log_prob.data = torch.tensor(probability).log()
    given = {"row": torch.arange(2), "log_prob": torch.tensor(old).log(), "advantage": torch.tensor(advantage)}
    learner.update(batch | given)
    return learner.metrics()["loss"], module.log_prob.grad


WORKED = ([[0.6, 0.2, 0.5], [0.8, 0.1, 0.9]], [[0.4, 0.4, 0.5], [0.2, 0.2, 1.0]], [[1, 1, 1], [1, 1, 0]], [1.0, -1.0])


@pytest.mark.parametrize(
    ("settings", "value"),
    [
        ({"loss": "grpo", "kl": 0.1}, 0.358702),
        ({"loss": "dapo"}, 0.204),
        ({"loss": "gspo"}, 0.252827),
        ({"loss": "cispo"}, 0.044048),
        ({"loss": "sapo"}, 0.267231),
    ],
)
def test_the_worked_losses_whole_and_in_micro_batches(settings, value):
    (whole, gradient), (split, split_gradient) = (loss_of(*WORKED, rows, **settings) for rows in (2, 1))
    assert [whole, split] == pytest.approx([value, value], abs=1e-6)
    torch.testing.assert_close(gradient, split_gradient)
    assert gradient[1, 2] == 0


def test_cispo_takes_no_gradient_through_its_ratio():
    _, gradient = loss_of(*WORKED, loss="cispo")
    torch.testing.assert_close(gradient, torch.tensor([[-1.5, -0.5, -1], [4, 0.5, 0]]) / 5)


@pytest.mark.parametrize("rows_at_a_time", [1, 2])
def test_the_token_mean_does_not_depend_on_the_split(rows_at_a_time):
    same = [[0.5] * 3] * 2  # So the token losses are [4] and [0, 0, 0].
    loss, _ = loss_of(same, same, [[1, 0, 0], [1, 1, 1]], [-4.0, 0.0], rows_at_a_time, loss="dapo")
    assert loss == pytest.approx(1)


def advantages(rewards, scale=True):
    reward = torch.tensor([[7.0 if reward is None else reward] for reward in rewards])
    weight = torch.tensor([[float(reward is not None)] for reward in rewards])
    return losses.group_advantages(reward, weight, scale).flatten().tolist()


def test_advantages():
    assert advantages([1.0, 0.0]) == pytest.approx([0.5 / (math.sqrt(0.5) + 1e-4) * sign for sign in (1, -1)])
    assert advantages([1.0, None, 3.0], scale=False) == [-1, 0, 1]
    assert advantages([0.35] * 8) == [0] * 8
    assert advantages([None, *[0.35] * 7]) == [0] * 8
    assert advantages([2.0]) == advantages([None]) == [0]
