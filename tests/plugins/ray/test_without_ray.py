"""What needs no running Ray: V-trace, sharing out and joining, and refusals."""

import gymnasium
import hypothesis
import pytest
import torch
from hypothesis import strategies

import graftrl
from graftrl import GraftError, returns
from graftrl.registry import registry
from graftrl_ray import APPOLearner, shares, vtrace, wire
from helpers import VECTOR, rollout_of, small_ppo


def column(*values):
    return torch.tensor(values).float()[:, None]


def test_vtrace_by_hand():
    # δ = [1 + .5·2 − 1, 2 + .5·3 − 2, 3 + .5·4 − 3] = [1, 1.5, 2]; ρ = [2, .5, 1.5] and c = [1, .5, 1].
    # v − V = [2 + .5·1·1.5, .75 + .5·.5·3, 3] = [2.75, 1.5, 3]; the advantage is ρ·(r + .5·v′ − V).
    rollout = rollout_of([1, 2, 3], gamma=0.5)
    advantage, target = vtrace(rollout, column(1, 2, 3), column(2, 3, 4), column(4, 0.5, 1.5), ratio_cap=2)
    torch.testing.assert_close(target, column(3.75, 3.5, 6))
    torch.testing.assert_close(advantage, column(2 * (1 + 1.75 - 1), 0.5 * (2 + 3 - 2), 1.5 * (3 + 2 - 3)))


def test_vtrace_stops_at_ends_and_skips_padding():
    # The truncated step bootstraps, .5·(1 + .5·10 − 0), and the terminal one does not.
    flags = {"truncated": [1, 0, 0, 0], "terminated": [0, 0, 1, 0], "valid": [1, 0, 1, 1]}
    rollout = rollout_of([1, 50, 4, 100], gamma=0.5, **flags)
    advantage, target = vtrace(rollout, column(0, 0, 0, 0), column(10, 10, 10, 0), column(0.5, 1, 0.25, 0))
    torch.testing.assert_close(advantage, column(3, 0, 1, 0))
    torch.testing.assert_close(target, advantage)


def test_vtrace_on_policy_is_gae():
    value, after = column(0.3, -1, 2, 0.5), column(-1, 7, 0.5, 1)
    rollout = rollout_of([1, 0, 2, 1], truncated=[0, 1, 0, 0], gamma=0.9)
    advantage, _ = vtrace(rollout, value, after, torch.ones_like(value), lam=0.8)
    torch.testing.assert_close(advantage, returns.gae(rollout, value, after, 0.8))


def test_appo_corrects_for_the_policy_that_acted_and_clips_around_the_present_one():
    class Even(graftrl.RLModule):
        def setup(self):
            self.logits = torch.nn.Parameter(torch.zeros(2))

        def forward(self, batch):
            zero = batch["obs"] * 0
            return {"dist": self.distribution(zero + self.logits, batch), "value": zero[:, 0]}

    learner = APPOLearner(Even(graftrl.Spaces(VECTOR, gymnasium.spaces.Discrete(2))), standardize_advantages=False)
    obs, acted = torch.zeros(2, 1, 1), {"action": torch.zeros(2, 1).long(), "log_prob": column(1, 0.25).log()}
    with torch.no_grad():
        rows = learner.prepare(rollout_of([4, 6], terminated=[1, 1]) | acted | {"obs": obs, "next_obs": obs})
    torch.testing.assert_close(rows["advantage"], column(0.5 * 4, 1 * 6))  # π/μ is .5, and 2 capped at 1.
    torch.testing.assert_close(rows["log_prob"].exp(), column(0.5, 0.5))


@hypothesis.given(strategies.lists(strategies.tuples(*[strategies.integers(1, 4)] * 3), min_size=1, max_size=3))
def test_joining_keeps_every_row_and_pads_with_real_ones(sizes):
    rollouts = []
    for worker, (steps, width, tokens) in enumerate(sizes):
        valid = torch.ones(steps, width, dtype=torch.bool)
        obs = {"number": torch.arange(steps * width).view(steps, width) + 100.0 * (worker + 1)}
        rollouts.append({"obs": obs, "valid": valid, "weight": 2.0 * valid, "action": torch.ones(steps, width, tokens)})
    joined = shares.join([wire.unpack(wire.pack(rollout)) for rollout in rollouts])
    numbers, valid = joined["obs"]["number"], joined["valid"]
    assert numbers.T[valid.T].tolist() == [n for own in rollouts for n in own["obs"]["number"].T.flatten().tolist()]
    assert torch.equal(joined["weight"], 2.0 * valid)
    assert torch.isin(numbers[~valid], numbers[valid]).all()
    assert joined["action"][valid].sum() == sum(steps * width * tokens for steps, width, tokens in sizes)


def test_joining_policies_that_some_workers_have_no_rows_of():
    joined = shares.join([{"a": rollout_of([1])}, {}, {"a": rollout_of([2, 3]), "b": rollout_of([4])}])
    assert {name: own["reward"][own["valid"]].tolist() for name, own in joined.items()} == {"a": [1, 2, 3], "b": [4]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.float64])
def test_tensors_cross_the_wire_unchanged_and_a_slice_goes_alone(dtype):
    tensor = torch.arange(100_000).to(dtype).view(-1, 10)[:3, ::2]
    packed = wire.pack(tensor)
    torch.testing.assert_close(wire.unpack(packed), tensor, rtol=0, atol=0)
    assert len(packed) < 1000


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("vpg", {"workers": 11}, "10 episodes, which cannot be shared among workers=11"),
        ("ppo", {"workers": -1}, "Bad setting workers"),
        ("ppo", {"learners": 0}, "Bad setting learners"),
        ("ppo", {"address": "auto"}, "'address' would have no effect"),
        ("ppo", {"learners": 2, "worker_device": "cuda"}, "'worker_device' would have no effect"),
        ("ppo", {"learners": 2, "accelerate": "on"}, "cannot be captured"),
        ("dqn", {"learners": 2, "shards": 2}, "multiply batch_size"),
        ("appo", {"max_age": None}, "max_age of at least 1"),
        ("appo", {"max_age": 0}, "max_age of at least 1"),
        ("ppo", {"workers": 2, "env": lambda: gymnasium.make_vec("CartPole-v1", 2)}, "cannot be shared out"),
        ("bc", {"workers": 2, "env": None, "data": {"x": [0.0, 1] * 9, "action": [0, 1] * 9}}, "would read again"),
        (
            "pipeline",
            {"workers": 2, "stages": {"one": {"losses": ["ppo"], "steps": 100}}},
            "neither workers nor learners",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(algorithm, settings, message):
    with pytest.raises(GraftError, match=message):
        graftrl.make(algorithm, **{"env": "CartPole-v1"} | settings)


def test_without_the_plugin_the_error_says_so(monkeypatch):
    monkeypatch.setattr(registry(), "entries", [entry for entry in registry().entries if entry.kind != "cluster"])
    with pytest.raises(GraftError, match="need a plugin with a cluster"):
        small_ppo(workers=2)
    assert small_ppo(workers=0).train(until=1).steps == 32


def test_a_checkpoints_address_needs_trust(tmp_path):
    small_ppo(workers=2, address="127.0.0.1:6379").save(tmp_path)
    with pytest.raises(GraftError, match=r"names address='127.0.0.1:6379'"):
        graftrl.load(tmp_path)
    for given in ({"trust": True}, {"address": "127.0.0.1:6379"}, {"address": None}, {"workers": 0}):
        graftrl.load(tmp_path, **given).close()


@pytest.mark.parametrize("starving", [{"num_envs": 1}, {"batch_size": 2048}])
def test_appo_refuses_settings_under_which_no_batch_fills(starving):
    with pytest.raises(GraftError, match="max_age=2 keeps too few rows"):
        graftrl.make("appo", "CartPole-v1", workers=0, steps=3000, quiet=True, **starving).train()


def test_appo_passes_the_conformance_checks_in_one_process():
    assert "saving" in graftrl.testing.check_algorithm("appo", skip=["capture"])
