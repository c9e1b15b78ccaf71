"""An encoder that several policies share."""

import pytest
import safetensors
import torch
from torch import nn

import graftrl
from helpers import assert_same_state
from plugins.multiagent.games import Cues, Stays, run


def unit_encoder(space=None):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def reference(env, **settings):
    return graftrl.make("shared-encoder-vpg", env, **{"seed": 0, "quiet": True} | settings)


def rows(obs, weight=None, **columns):
    weight = torch.ones(len(obs)) if weight is None else torch.tensor(weight)
    columns = {name: torch.tensor(values) for name, values in columns.items()}
    return {"obs": torch.tensor(obs)[:, None], "weight": weight, "valid": weight > 0} | columns


def pair():
    return Stays({"a": (1, 2), "b": (1, 2)})


class Features(graftrl.Learner):
    """The encoder's gradient is the mean observation, and the critic's last bias has a gradient of 1."""

    def loss(self, batch):
        return self.module(batch)["features"][:, 0] + self.module.critic[-1].bias


class PlainFeatures(Features):
    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=self.config.lr)


def shared(learner, **settings):
    algo = run(pair, learner=learner, shared_encoder=True, encoder=unit_encoder, lr=0.1, **settings)
    return algo, algo.module["a"].trunk.encoder[-1]


def test_the_encoders_gradient_is_the_sum_worked_by_hand():
    # Logits are (0, h·f) with f = w·obs, so d(−G·log π(a))/dw = −G·(a − σ(h·f))·h·obs. At w = 0, σ is 1/2.
    # a, with h = 2: (−4·(1 − ½)·2·1 − 1·(0 − ½)·2·3) / 2 = −0.5.   b, with h = −1: −2·(1 − ½)·(−1)·5 = 5.
    algo = reference(pair, encoder=unit_encoder, hidden=())
    encoder = algo.module.encoder
    with torch.no_grad():
        encoder.weight.zero_()
        for name, slope in (("a", 2.0), ("b", -1.0)):
            algo.module[name].head[0].weight.copy_(torch.tensor([[0.0], [slope]]))
            algo.module[name].head[0].bias.zero_()
    passes = []
    encoder.register_forward_hook(lambda layer, inputs, output: passes.append(len(output)))
    batch = {"a": rows([1.0, 3.0], action=[1, 0], returns=[4.0, 1.0]), "b": rows([5.0], action=[1], returns=[2.0])}
    algo.learner.update(batch)
    assert encoder.weight.grad.item() == pytest.approx(4.5)
    assert encoder.weight.item() == pytest.approx(-0.01)
    assert passes == [3]
    assert "features" not in batch["a"]


def test_the_reference_encoder_runs_once_a_step_when_acting():
    algo = reference(pair, encoder=unit_encoder)
    encoder = algo.module.encoder
    algo.collector.collect(algo.module)
    passes = []
    encoder.register_forward_hook(lambda layer, inputs, output: passes.append(len(output)))
    algo.collector.collect(algo.module)
    assert passes == [20, 20]


def test_a_head_without_rows_is_not_stepped():
    algo = reference(pair)
    own = rows([1.0], action=[1], returns=[1.0])
    algo.learner.update({"a": own, "b": own})
    before = [algo.module[name].head[0].weight.clone() for name in "ab"]
    algo.learner.update({"a": own})
    assert [torch.equal(algo.module[n].head[0].weight, b) for n, b in zip("ab", before, strict=True)] == [False, True]


def test_under_ordinary_learners_adam_steps_the_encoder_once():
    algo, encoder = shared(Features)
    algo.learner.update({"a": rows([1.0]), "b": rows([1.0])})
    assert encoder.weight.item() == pytest.approx(0.9)


@pytest.mark.parametrize("accelerate", ["off", "on"])
def test_under_ordinary_learners_the_step_is_with_the_sum(accelerate):
    algo, encoder = shared(PlainFeatures, accelerate=accelerate)
    for _ in range(3):
        algo.learner.update({"a": rows([1.0, 3.0]), "b": rows([5.0, 9.0], weight=[1.0, 0.0])})
    assert encoder.weight.item() == pytest.approx(1 - 3 * 0.1 * (2 + 5))
    # A policy whose step is skipped adds nothing.
    algo.learner.update({"a": rows([1.0, 3.0]), "b": rows([5.0, float("nan")])})
    assert encoder.weight.item() == pytest.approx(-1.1 - 0.1 * 2)
    assert [algo.module[name].critic[-1].bias.item() for name in "ab"] == pytest.approx([-0.4, -0.3])


def test_momentum_does_not_move_what_has_no_rows():
    algo, encoder = shared(Features)
    algo.learner.update({"a": rows([1.0]), "b": rows([1.0])})
    algo.learner.update({"a": rows([1.0], weight=[0.0])})
    assert encoder.weight.item() == pytest.approx(0.9)
    assert [algo.module[name].critic[-1].bias.item() for name in "ab"] == pytest.approx([-0.1, -0.1])


def test_an_encoder_object_is_not_shared_unless_asked():
    algo = run(pair, encoder=unit_encoder())
    assert not set(algo.module["a"].parameters()) & set(algo.module["b"].parameters())


def test_a_frozen_policy_does_not_follow_the_shared_encoder():
    agents = ["same_0", "contrary_0", "old_0"]
    algo = run(Cues, env_kwargs={"agents": agents}, shared_encoder=True, policies={"old": {"frozen": True}})
    before = {name: value.clone() for name, value in algo.module["old"].state_dict().items()}
    algo.train()
    assert_same_state(before, dict(algo.module["old"].state_dict()))


def odd_encoder(space):
    return nn.Sequential(nn.Linear(space.shape[0], 13), nn.Tanh(), nn.Linear(13, 17))


@pytest.mark.parametrize("agents", [("same_0", "contrary_0"), ("same_0", "wide_0")])
@pytest.mark.parametrize("kind", ["reference", "ppo", "mappo"])
def test_a_checkpoint_stores_the_encoder_once_and_each_policy_loads_with_it(kind, agents, tmp_path):
    settings = {"env_kwargs": {"agents": agents}, "encoder": odd_encoder, "steps": 100}
    if kind == "reference":
        algo = reference(Cues, mapping="prefix", **settings)
    else:
        algo = run(Cues, shared_encoder=True, central_critic=kind == "mappo", **settings)
    saved = algo.train().save(tmp_path / "run")
    [weight] = [p for p in algo.module.parameters() if p.shape == (17, 13)]
    with safetensors.safe_open(saved / "tensors.safetensors", "pt") as file:
        alike = [file.get_tensor(key) for key in file.keys() if file.get_slice(key).get_shape() == [17, 13]]  # noqa: SIM118
    assert len(alike) == 3  # The weight, and one Adam's two moments.
    assert sum(torch.equal(tensor, weight) for tensor in alike) == 1

    for name, member in algo.module.members.items():
        policy = graftrl.load_policy(saved, policy=name, encoder=odd_encoder)
        assert_same_state(dict(policy.module.state_dict()), dict(member.state_dict()))
        obs = torch.randn(20, 4 if name == "wide" else 2, generator=torch.Generator().manual_seed(0))
        given = {"observation": obs, "env_state": torch.ones(20, 2)} if kind == "mappo" else obs
        assert policy.act(obs.numpy()).tolist() == algo.module({name: {"obs": given}})[name]["dist"].mode.tolist()
