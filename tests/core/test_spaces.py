"""Spaces, masks and memory, alone and together."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import graftrl
from graftrl import GraftError, Spaces
from graftrl.distributions import Categorical, Normal
from graftrl_nets import ActorCritic
from helpers import VECTOR, Counting, Logits, Sampling, assert_same_state, small_ppo

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
bounds = st.sampled_from([(-1, 1), (10, 20), (0.1, 0.7), (0, np.inf), (-np.inf, np.inf), (2, 2)])
leaves = st.one_of(
    st.builds(
        lambda b, s, t: spaces.Box(t(b[0]), t(b[1]), s, t), bounds, shapes, st.sampled_from([np.float32, np.float64])
    ),
    st.builds(lambda s, t: spaces.Box(0, 9, s, t), shapes, st.sampled_from([np.uint8, np.int32, np.uint16])),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(
        lambda s, start: spaces.MultiDiscrete(np.arange(math.prod(s)).reshape(s) % 3 + 2, start=np.full(s, start)),
        shapes.filter(len),
        st.integers(-1, 1),
    ),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | shapes.filter(len)),
)


def nests(leaves):
    def wrap(inner):
        dicts = st.dictionaries(st.sampled_from(["b", "a", "x.y"]), inner, min_size=1).map(lambda d: list(d.items()))
        return st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple) | dicts.map(spaces.Dict)

    return st.recursive(leaves, wrap, max_leaves=5)


images = st.sampled_from([(36, 36), (2, 36, 40), (36, 36, 3), (2, 36, 36, 3)]).map(
    lambda shape: spaces.Box(0, 255, shape, np.uint8)
)


@settings(max_examples=60)
@given(nests(leaves | images), nests(leaves), st.sampled_from([None, "lstm", "gru"]))
def test_any_spaces_train_act_save_and_load(tmp_path_factory, observation, action, memory):
    folder = tmp_path_factory.mktemp("run")

    def env():
        return Sampling(observation, action)  # It fails on an action outside its space.

    with small_ppo(env, memory=memory, rollout_steps=4, epochs=1, steps=16, lr=0.05, out=folder) as algo:
        algo.train().evaluate(1)
    with graftrl.load(folder, env=env) as resumed:
        assert_same_state(resumed.state_dict(), algo.state_dict())
    trained, loaded = graftrl.Policy(algo.module), graftrl.load_policy(folder)
    obs = env().reset(seed=0)[0]
    assert_same_state(loaded.act(obs), trained.act(obs))
    chosen = loaded.act(obs, deterministic=False)
    assert action.contains(chosen[0] if memory else chosen)


@pytest.mark.parametrize(
    ("space", "named"),
    [
        (spaces.Text(5), "observation is Text"),
        (spaces.Dict(a=spaces.Tuple([spaces.Sequence(VECTOR)])), r"observation\['a'\]\[0\] is Sequence"),
        (spaces.Dict(), "Dict"),
    ],
)
def test_a_space_that_cannot_be_served_is_refused_by_name(space, named):
    with pytest.raises(GraftError, match=named):
        small_ppo(lambda: Sampling(space, spaces.Discrete(2)))


def test_the_start_of_a_space():
    space = spaces.Discrete(3, start=-1)
    module = Logits(Spaces(space, space))
    assert module.flat_obs({"obs": torch.tensor([-1])}).tolist() == [[1, 0, 0]]
    assert graftrl.Policy(module).act([-1, 0, 1]).tolist() == [-1, 0, 1]


def test_multi_discrete_keeps_its_shape():
    module = Logits(Spaces(spaces.Box(0, 1, (14,)), spaces.MultiDiscrete([[2, 3], [4, 5]])))
    columns = module.act({"obs": torch.zeros(1, 14)})
    assert columns["action"].shape == (1, 2, 2)
    assert columns["log_prob"].item() == pytest.approx(-4.787, abs=1e-3)
    assert graftrl.Policy(module).act(np.eye(14)[[1, 2, 8, 11]].sum(0)).tolist() == [[1, 0], [3, 2]]


def test_a_bounded_box_is_rescaled():
    actions = Logits(Spaces(VECTOR, spaces.Box(10, 20, (1,)))).actions
    assert actions.to_env(torch.tensor([[0.0], [-1], [0.5], [9]])).flatten().tolist() == [15, 10, 17.5, 20]
    assert actions.from_env(torch.tensor([17.5])).item() == 0.5


def test_distributions_agree_with_torchs():
    torch.manual_seed(0)
    a, b, c, d = torch.randn(4, 5, 3)
    reference = torch.distributions
    for make, theirs in (
        (lambda x, y: Categorical(x), lambda x, y: reference.Categorical(logits=x)),
        (Normal, lambda x, y: reference.Independent(reference.Normal(x, y.exp()), 1)),
    ):
        action = make(a, b).sample()
        torch.testing.assert_close(make(a, b).log_prob(action), theirs(a, b).log_prob(action))
        torch.testing.assert_close(make(a, b).entropy(), theirs(a, b).entropy())
        torch.testing.assert_close(make(a, b).kl(make(c, d)), reference.kl_divergence(theirs(a, b), theirs(c, d)))
    drawn = Categorical(torch.tensor([0.1, 0.2, 0.7]).log().expand(50_000, 3)).sample()
    assert (drawn.bincount() / 50_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


@pytest.mark.parametrize("shape", [(3, 40, 50), (40, 50, 3)])
def test_images_are_stored_as_bytes_and_seen_channels_first(shape):
    algo = small_ppo(lambda: Sampling(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)))
    obs = algo.collector.collect(algo.module)["obs"]
    assert obs.dtype == torch.uint8
    expected = obs if shape[0] == 3 else obs.permute(0, 1, 4, 2, 3)
    torch.testing.assert_close(algo.module.observations.encode(obs), expected / 255)


def test_the_critic_sees_keys_that_the_actor_does_not():
    module = ActorCritic(Spaces(spaces.Dict(seen=VECTOR, secret=VECTOR), VECTOR), critic_only="secret")
    outputs = module({"obs": {"seen": torch.ones(2, 1), "secret": torch.tensor([[0.0], [1]])}})
    assert outputs["dist"].mean[0] == outputs["dist"].mean[1]
    assert outputs["value"][0] != outputs["value"][1]
    assert graftrl.Policy(module).act({"seen": [1]}).item() == pytest.approx(outputs["dist"].mean[0].item())


def test_large_masks():
    torch.manual_seed(0)
    logits = (30 * torch.randn(10_000, 1400)).requires_grad_()
    mask = torch.rand(10_000, 1400) < torch.rand(10_000, 1) ** 6
    mask[torch.arange(10_000), torch.randint(1400, (10_000,))] = True
    dist = Categorical(logits, mask)
    for action in (dist.sample(), dist.mode):
        assert mask.gather(1, action[:, None]).all()
    dist.entropy().sum().backward()
    assert dist.entropy().isfinite().all()
    assert logits.grad.isfinite().all()


class OneWay(gymnasium.Env):
    """At step t of three, only action t is legal. At the end nothing is."""

    action_space = spaces.Discrete(3)

    def __init__(self, source="info", length=3):
        self.source, self.length = source, length
        self.observation_space = spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(3)) if source == "obs" else VECTOR
        if source == "method":
            self.action_masks = self.mask

    def mask(self):
        return [self.t == action for action in range(3)]

    def show(self):
        obs = np.zeros(1, np.float32)
        if self.source == "obs":
            return {"x": obs, "action_mask": np.int8(self.mask())}, {}
        return obs, {"action_mask": self.mask()} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show()

    def step(self, action):
        assert action == self.t
        self.t += 1
        obs, info = self.show()
        return obs, 1.0, self.t == self.length, False, info


@pytest.mark.parametrize("source", ["info", "obs", "method"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_masks_from_each_source(source, mode):
    def make():
        return OneWay(source)

    algo = small_ppo(make if mode is None else SyncVectorEnv([make] * 2, autoreset_mode=mode), num_envs=...)
    rollout = algo.train(until=1).collector.collect(algo.module)
    assert torch.equal(rollout["action_mask"], torch.eye(3).bool()[rollout["action"]])
    assert (rollout["log_prob"] == 0).all()
    going = ~rollout["terminated"]
    assert torch.equal(rollout["next_action_mask"][going].int().argmax(-1), rollout["action"][going] + 1)
    if mode is None:
        assert not rollout["next_action_mask"][~going].any()
    assert algo.evaluate(2).returns == [3, 3]


def test_a_mask_that_allows_nothing_is_an_error_when_acting():
    with pytest.raises(GraftError, match="mask of env 0 allows no action"):
        small_ppo(lambda: OneWay(length=9)).train()


def test_a_masked_policy_refuses_to_act_without_a_mask(tmp_path):
    small_ppo(OneWay).save(tmp_path)
    policy = graftrl.load_policy(tmp_path)
    assert policy.act([0], mask=[0, 0, 1]) == 2
    assert policy.act([[0], [0]], mask=[[0, 1, 0], [1, 0, 0]]).tolist() == [1, 0]
    for mask, message in ((None, "trained with action masks"), ([0, 0, 0], "allows no action"), ([1, 1], "2 flags")):
        with pytest.raises(GraftError, match=message):
            policy.act([0], mask=mask)


@pytest.mark.parametrize("mask", [[0, 1, 0, 0, 1, 1, 0], {"a": [0, 1], "c": ([0, 0, 1], [1, 0]), "b": None}])
def test_masks_for_mixed_actions(mask):
    action = spaces.Dict(a=spaces.Discrete(2), b=VECTOR, c=spaces.MultiDiscrete([3, 2]))
    chosen = graftrl.Policy(ActorCritic(Spaces(VECTOR, action, masked=True))).act([0], mask, deterministic=False)
    assert (chosen["a"], chosen["c"].tolist()) == (1, [2, 0])


class RunningSum(Logits):
    def initial_state(self):
        return {"sum": torch.zeros(1)}

    def forward(self, batch):
        def add(x, state):
            return state["sum"] + x, {"sum": state["sum"] + x}

        total, state = self.unroll(add, torch.ones_like(batch["obs"]), batch)
        dist = self.distribution(total + self.bias, batch)
        return {"dist": dist, "state": state, "columns": {"acted": total[..., 0]}}


@pytest.mark.parametrize("rollout_steps", [1, 3, 4])
@pytest.mark.parametrize("sequence_length", [1, 2, 3, 16])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_recurrent_state_does_not_cross_episodes(rollout_steps, sequence_length, mode):
    rows = []

    class Checking(graftrl.Learner):
        def loss(self, batch):
            outputs, after = self.module(batch), self.module(graftrl.successor(batch))
            found = [
                batch["obs"][..., 0] + 1,
                batch["acted"],
                outputs["columns"]["acted"],
                after["columns"]["acted"] - 1,
            ]
            rows.extend(torch.stack(found, -1)[batch["valid"]].tolist())
            return outputs["dist"].entropy()

    class Plain(graftrl.Algorithm):
        defaults = {"module": RunningSum, "learner": Checking, "steps": 12}

    env = (lambda: Counting(2)) if mode is None else SyncVectorEnv([lambda: Counting(2)], autoreset_mode=mode)
    graftrl.make(Plain, env, rollout_steps=rollout_steps, sequence_length=sequence_length, quiet=True).train()
    assert len(rows) >= 12
    assert {tuple(row) for row in rows} == {(1, 1, 1, 1), (2, 2, 2, 2)}


def test_a_recurrent_policy_takes_and_returns_its_state():
    policy = graftrl.Policy(RunningSum(Spaces(VECTOR, spaces.Discrete(2))))
    _, state = policy.act([0])
    assert policy.act([0], state=state)[1]["sum"].tolist() == [2]
    assert policy.act([[0], [0]], state={"sum": [[5], [7]]})[1]["sum"].tolist() == [[6], [8]]
    assert policy.act([0])[1]["sum"].tolist() == [1]


@pytest.mark.parametrize(
    ("obs", "message"), [([1, 2], "shape"), ([np.nan], "NaN"), ("text", "Cannot read"), ([[[1]]], "shape")]
)
def test_a_policy_refuses_a_bad_observation(obs, message):
    with pytest.raises(GraftError, match=message):
        graftrl.Policy(ActorCritic(Spaces(VECTOR, VECTOR))).act(obs)


def test_a_users_encoder_keeps_the_masks_and_the_memory(tmp_path):
    class Encoder(nn.Linear):
        def forward(self, obs):
            assert obs.keys() == {"x"}
            assert obs["x"].dim() == 2
            return super().forward(obs["x"])

    encoder = Encoder(1, 5)
    before = encoder.bias.detach().clone()
    algo = small_ppo(lambda: OneWay("obs"), encoder=encoder, memory="gru", out=tmp_path).train(until=64)
    assert torch.equal(encoder.bias, before)  # The run has trained its own copy.
    encoder = algo.module.trunk.encoder
    assert not torch.equal(encoder.bias, before)
    with pytest.raises(GraftError, match="Give it again, as encoder="):
        graftrl.load_policy(tmp_path)
    policy = graftrl.load_policy(tmp_path, encoder=lambda space: Encoder(1, 5))
    assert torch.equal(policy.module.trunk.encoder.bias, encoder.bias)
    assert policy.act({"x": [0], "action_mask": [0, 1, 0]})[0] == 1


def test_a_frozen_encoder_keeps_its_statistics():
    algo = small_ppo(encoder=nn.BatchNorm1d(4).requires_grad_(False)).train(until=1)
    assert algo.module.trunk.encoder.running_var.tolist() == [1] * 4


def test_a_module_that_ignores_the_mask_is_stopped():
    class Ignoring(Logits):
        def forward(self, batch):
            return {"dist": torch.distributions.Categorical(logits=self.flat_obs(batch) + torch.tensor([0, 0, 99]))}

    algo = small_ppo(OneWay, module=Ignoring, hidden=...)
    for attempt in (algo.train, lambda: graftrl.Policy(algo.module).act([0], mask=[1, 0, 0])):
        with pytest.raises(GraftError, match="the mask forbids"):
            attempt()


def test_a_list_of_tuples_is_a_batch():
    pair = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)])
    policy = graftrl.Policy(Logits(Spaces(pair, spaces.MultiDiscrete([2, 2]))))
    assert policy.act([(0, 1), (1, 1), (1, 0)]).tolist() == [[0, 1], [1, 1], [1, 0]]
    assert policy.act([1, 0]).tolist() == [1, 0]
    with pytest.raises(GraftError, match="3 parts"):
        policy.act([[0, 1], [1, 1], [1, 0]])
