"""DQN, SAC and TD3, the pieces that they explore with, and the examples that are built on those."""

import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import graftrl
from graftrl import GraftError
from graftrl_dqn import DQNLearner, DQNModule
from graftrl_nets import ActionNoise, EpsilonGreedy, Squashed
from graftrl_sac import SACLearner
from graftrl_td3 import TD3Learner
from helpers import VECTOR, Counting, Sampling, assert_same_state

EXAMPLES = Path(__file__).parents[2] / "examples"
LEVER = spaces.Box(10, 20, (1,))
ENVS = {"dqn": "CartPole-v1", "sac": "Pendulum-v1", "td3": "Pendulum-v1"}


def small(algorithm, env=None, **chosen):
    base = {"steps": 64, "hidden": 8, "batch_size": 8, "capacity": 40, "learning_starts": 16, "iteration_steps": 16}
    return graftrl.make(algorithm, env or ENVS[algorithm], **base | {"seed": 0, "quiet": True} | chosen)


def one_row(**columns):
    row = {"obs": [0.0], "next_obs": [1.0], "reward": 0.0, "discount": 0.9, "weight": 1.0} | columns
    return {name: torch.tensor([value]) for name, value in row.items()}


def test_a_saturated_tanh_keeps_its_log_probability_and_gradients():
    mean, log_std = torch.tensor([10.0], requires_grad=True), torch.zeros(1, requires_grad=True)
    dist = Squashed(mean, log_std)
    log_prob = dist.log_prob(dist.squash(mean + 0 * log_std))
    assert log_prob.item() == pytest.approx(17.695, abs=1e-3)
    assert [gradient.item() for gradient in torch.autograd.grad(log_prob, [mean, log_std])] == pytest.approx([2, -1])
    assert dist.log_prob(torch.ones(1)).isfinite()


def test_the_squashed_density_integrates_to_one():
    actions = torch.linspace(-1, 1, 2001)[:, None]
    density = Squashed(torch.tensor([0.3]), torch.tensor([-0.5])).log_prob(actions).exp()
    assert torch.trapezoid(density, actions[:, 0]).item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("epsilon", "probs"), [(0.0, [0, 0, 1]), (0.2, [0.1, 0, 0.9]), (1.0, [0.5, 0, 0.5])])
def test_epsilon_greedy_keeps_to_legal_actions(epsilon, probs):
    torch.manual_seed(0)
    dist = EpsilonGreedy(torch.tensor([1.0, 100, 2]).expand(5000, 3), epsilon, torch.tensor([True, False, True]))
    assert dist.probs[0].tolist() == pytest.approx(probs)
    assert (dist.sample().bincount() / 5000).tolist() == pytest.approx(probs, rel=0.15)
    assert (dist.mode == 2).all()


def test_action_noise_is_clipped_and_stays_in_bounds():
    actions = ActionNoise(torch.full((1000, 1), 0.75), 1.0, clip=0.5).sample()
    assert (actions.min(), actions.max()) == (0.25, 1)


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_actions_are_in_the_envs_units_in_warm_up_and_after_loading(algorithm, tmp_path):
    env = Counting(action_space=LEVER)
    run = small(algorithm, lambda: env, steps=416, learning_starts=400, capacity=416, sampler="newest", lr=0)
    with torch.no_grad():
        run.module.actor[-1].weight.zero_()
        run.module.actor[-1].bias.zero_()[1:] = -5
    run.train().save(tmp_path)
    given = np.concatenate(env.actions)
    assert np.histogram(given[:400], 4, (10, 20))[0].tolist() == pytest.approx([100] * 4, abs=35)
    assert given[400:] == pytest.approx(15, abs=2.5)
    assert 15 + 5 * run.buffer.sample()[0]["action"][:, 0].numpy() == pytest.approx(given[:-9:-1])
    assert graftrl.load_policy(tmp_path).act([0]).tolist() == [15]


@pytest.mark.parametrize(
    ("algorithm", "actions", "message"),
    [
        ("sac", VECTOR, "bounded Box.*Give it bounds"),
        ("td3", VECTOR, "bounded Box"),
        ("sac", spaces.Discrete(2), "bounded Box"),
        ("dqn", LEVER, "needs Discrete actions"),
    ],
)
def test_actions_that_an_algorithm_cannot_take_are_refused_at_construction(algorithm, actions, message):
    with pytest.raises(GraftError, match=message):
        small(algorithm, lambda: Counting(action_space=actions))


class Table(graftrl.RLModule):
    """Its values are 0 at observation 0, and [1, 100] at observation 1."""

    def setup(self):
        self.values = torch.nn.Parameter(torch.tensor([1.0, 100]))

    def forward(self, batch):
        return {"q": batch["obs"] * self.values}


@pytest.mark.parametrize("double", [True, False])
def test_the_dqn_target_obeys_the_next_mask(double):
    learner = DQNLearner(Table(graftrl.Spaces(VECTOR, spaces.Discrete(2))), double=double)
    batch = one_row(action=0, action_mask=[True, True], next_action_mask=[True, False])
    assert learner.loss(batch).priority.item() == pytest.approx(0.9)
    assert learner.loss(batch | one_row(reward=2.0, discount=0.0, next_action_mask=[False, False])).priority == 2


@pytest.mark.parametrize(("double", "target"), [(True, 0.9), (False, 90)])
def test_double_dqn_chooses_by_one_network_and_values_by_the_other(double, target):
    learner = DQNLearner(Table(graftrl.Spaces(VECTOR, spaces.Discrete(2))), double=double)
    learner.module.values.data = torch.tensor([7.0, 5])
    assert learner.loss(one_row(action=0)).priority.item() == pytest.approx(target)


def test_dueling_centres_the_legal_actions_on_the_value():
    module = DQNModule(graftrl.Spaces(VECTOR, spaces.Discrete(3)), dueling=True, hidden=())
    module.head[0].bias.data, module.value[0].bias.data = torch.tensor([1.0, 3, 50]), torch.tensor([10.0])
    assert module(one_row(action_mask=[True, True, False]))["q"][0, :2].tolist() == [9, 11]


def test_the_target_network_holds_weights_and_statistics_of_its_own():
    encoder = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    torch.nn.init.zeros_(encoder[0].weight)
    learner = DQNLearner(DQNModule(graftrl.Spaces(VECTOR, spaces.Discrete(2)), encoder=encoder))
    torch.nn.init.constant_(encoder[0].weight, 5)
    encoder[1].running_mean.fill_(5)
    held = learner.target.network.trunk.encoder
    assert (held[0].weight.item(), held[1].running_mean.item()) == (0, 0)
    learner.target.sync()
    assert (held[0].weight.item(), held[1].running_mean.item()) == (5, 5)


class Worked(graftrl.RLModule):
    """Q = [2, 3]·obs + action. The policy always takes 0.5, and gives it a log-probability of −2."""

    def __init__(self):
        super().__init__(graftrl.Spaces(VECTOR, LEVER))

    def setup(self):
        self.actor = torch.nn.ParameterList([torch.tensor([[0.5]])])
        self.slopes = torch.nn.Parameter(torch.tensor([[2.0], [3.0]]))

    def forward(self, batch):
        dist = ActionNoise(self.actor[0], 0.0)
        dist.log_prob = lambda action: torch.tensor([-2.0])
        return {"dist": dist, "q": lambda action: self.slopes * batch["obs"][:, 0] + action[:, 0]}


def test_the_worked_sac_update():
    learner = SACLearner(Worked(), temperature=0.5, lr=0.1, tau=0.5)
    learner.update(one_row(action=[0.25], reward=1.0))
    metrics = learner.metrics()
    # The target is 1 + 0.9·(2.5 + 0.5·2) = 4.15, and both critics say 0.25.
    assert metrics["critic_loss"] == pytest.approx(3.9**2)
    assert metrics["actor_policy_loss"] == pytest.approx(0.5 * -2 - 0.5)
    # An entropy of 2 is above the target of −1, so the temperature falls. Adam's first step is its rate.
    assert learner.log_temperature.item() == pytest.approx(math.log(0.5) - 0.1)
    assert (learner.module.actor[0].item(), learner.target.network.actor[0].item()) == pytest.approx((0.6, 0.55))


def test_the_worked_td3_update_and_its_delay():
    learner, seen = TD3Learner(Worked(), target_noise=0, lr=0.1, tau=0.5), []
    for _ in range(3):
        learner.update(one_row(action=[0.25], reward=1.0))
        seen += [learner.module.actor[0].item(), learner.target.network.actor[0].item()]
        if len(seen) == 2:
            assert learner.metrics()["critic_loss"] == pytest.approx(2 * (1 + 0.9 * 2.5 - 0.25) ** 2)
    assert seen == pytest.approx([0.5, 0.5, 0.6, 0.55, 0.6, 0.55])


@pytest.mark.parametrize(
    ("algorithm", "chosen"),
    [
        ("dqn", {"memory": "gru", "sequence_length": 4, "n_step": 2, "sampler": "prioritized", "dueling": True}),
        ("sac", {"n_step": 3, "sampler": "prioritized", "num_envs": 2, "normalize": "obs"}),
        ("td3", {"n_step": 2, "sampler": "prioritized", "max_uses": 12, "memory": "lstm", "sequence_length": 2}),
    ],
)
def test_a_run_resumes_bit_for_bit(algorithm, chosen, tmp_path):
    unbroken = small(algorithm, steps=80, **chosen).train()
    small(algorithm, steps=80, out=tmp_path, **chosen).train(until=48)
    assert unbroken.learner.updates > 8
    assert_same_state(graftrl.load(tmp_path, quiet=True).train().state_dict(), unbroken.state_dict())


def test_without_saved_contents_a_resumed_run_fills_the_buffer_anew(tmp_path):
    small("dqn", out=tmp_path, save_contents=False).train(until=32)
    resumed = graftrl.load(tmp_path, quiet=True)
    assert (len(resumed.buffer), resumed.learner.updates) == (0, 5)
    assert resumed.train().learner.updates == 10


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_images_and_nested_observations_train(algorithm):
    seen = spaces.Dict(picture=spaces.Box(0, 255, (36, 36), np.uint8), more=spaces.Tuple([VECTOR, spaces.Discrete(3)]))
    actions = spaces.Discrete(3, start=-1) if algorithm == "dqn" else spaces.Box(0, 1, (2, 2))
    run = small(algorithm, lambda: Sampling(seen, actions), steps=20, n_step=2)
    before = run.module.trunk.encoder.cnns[0].linear.weight.clone()
    assert not torch.equal(run.train().module.trunk.encoder.cnns[0].linear.weight, before)


def test_a_users_loss_is_its_own_priority():
    class Plain(graftrl.Learner):
        def loss(self, batch):
            return 0 * self.module(batch)["q"].sum(-1) - 10 * batch["obs"][:, 0] - 10

    run = small("dqn", Counting, learner=Plain, sampler="prioritized", priority_exponent=1, gradient_steps=8).train()
    assert set(run.buffer.state_dict()["sampler"]["priorities"].round().tolist()) == {10, 20, 30}


class Recall(gymnasium.Env):
    """Shows one of two cues, then nothing. At the third step, naming the cue scores 1. Action 2 is masked."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def action_masks(self):
        return [True, True, False]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(2), 0
        return self.cue, {}

    def step(self, action):
        assert action != 2
        self.t += 1
        return 2, float(self.t == 3 and action == self.cue), self.t == 3, False, {}


class Steer(gymnasium.Env):
    """The lever, from 10 to 20, moves a point once. Only the step after pays, by the point's distance from 0."""

    observation_space, action_space = spaces.Box(-2, 2, (2,)), LEVER

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.uniform(-0.8, 0.8), 0])
        return self.obs, {}

    def step(self, action):
        if self.obs[1]:
            return self.obs, -10 * abs(float(self.obs[0])), True, False, {}
        self.obs = np.float32([self.obs[0] + (action[0] - 15) / 5, 1])
        return self.obs, 0.0, False, False, {}


QUICK = {"num_envs": 8, "rollout_steps": 1, "train_every": 8, "batch_size": 64, "learning_starts": 250, "lr": 1e-2}
QUICK |= {"capacity": 10_000, "iteration_steps": 250, "seed": 0, "quiet": True}


def score(algorithm, env, steps, **chosen):
    with graftrl.make(algorithm, env, steps=steps, **QUICK | chosen) as run:
        return run.train().evaluate(50).mean


def test_recurrent_masked_dqn_learns_to_remember():
    chosen = {"memory": "gru", "memory_size": 16, "sequence_length": 4, "target_every": 10, "dueling": True}
    assert score("dqn", Recall, 2000, hidden=16, sampler="prioritized", n_step=2, **chosen) == 1


@pytest.mark.parametrize(("algorithm", "chosen"), [("sac", {}), ("td3", {"sampler": "prioritized"})])
def test_sac_and_td3_learn_a_delayed_reward(algorithm, chosen):
    assert score(algorithm, Steer, 4000, hidden=(32, 32), tau=0.1, **chosen) > -1.5  # Standing still scores −4.


def example(name):
    return graftrl.references.resolve(f"{EXAMPLES / name.lower()}.py:{name}")


def first_row(algorithm, env, **chosen):
    """A run on episodes of two steps with a reward of 1 each, and the 3-step row that begins one."""
    run = graftrl.make(algorithm, env, **{"gamma": 0.5, "n_step": 3, "batch_size": 2, "rollout_steps": 2} | chosen)
    run.step()
    [batch] = run.buffer.sample()
    return run, graftrl.tree.map(lambda column: column[batch["obs"][:, 0] == 0], batch)


@pytest.mark.parametrize(("truncate", "target"), [(True, 3.5), (False, 1.5)])
def test_n_step_replay_gives_c51_the_right_target(truncate, target):
    run, batch = first_row(example("C51"), lambda: Counting(2, truncate), atoms=11, highest=10)
    last = run.learner.target.network.net[-1]
    last.weight.zero_()
    last.bias.zero_()[[8, 19]] = 100  # Both actions surely return 8.
    expected = torch.zeros(1, 11)
    expected[0, [math.floor(target), math.ceil(target)]] = 0.5
    assert torch.allclose(run.learner.target_probs(batch), expected, atol=1e-6)


@pytest.mark.parametrize(("truncate", "target"), [(True, 3.5), (False, 1.5)])
def test_n_step_replay_gives_crossq_the_right_target(truncate, target):
    run, batch = first_row(example("CrossQ"), lambda: Counting(2, truncate, LEVER))
    with torch.no_grad():
        run.learner.log_temperature.fill_(-100)
        for critic in run.module.critics:
            critic.layers[-1].weight.zero_()
            critic.layers[-1].bias.fill_(8)
    assert run.learner.q_and_target(batch)[1].item() == pytest.approx(target)


def test_c51_learns_compiled():
    chosen = {"num_envs": 4, "train_every": 4, "lr": "3e-3..0", "sampler": "prioritized", "accelerate": "on"}
    assert score(example("C51"), "CartPole-v1", 16_000, **chosen) > 100  # Random actions score 22.


def test_crossq_learns_compiled():
    assert score(example("CrossQ"), Steer, 12_000, lr=3e-3, width=32, accelerate="on") > -1.5


@pytest.mark.parametrize("before", [0.99, 0])
def test_a_new_gamma_reaches_the_saved_rows(before, tmp_path):
    small("dqn", gamma=before, batch_size=40, out=tmp_path).train()
    [rows] = graftrl.load(tmp_path, gamma=0.5).buffer.sample()
    assert rows["terminated"].any()
    torch.testing.assert_close(rows["discount"], 0.5 * ~rows["terminated"])


def test_a_buffer_that_fitted_can_be_loaded_beside_its_checkpoint(tmp_path, monkeypatch):
    small("dqn", capacity=10_000, out=tmp_path).train()
    # Room for the ledger twice, which making the run asks for, but for the rows and the ledger only once.
    monkeypatch.setattr(graftrl.hardware, "free_memory", lambda device: 10_000 * 150)
    assert len(graftrl.load(tmp_path).buffer) == 64
    with pytest.raises(GraftError, match=r"needs 0\.002 GB"):
        small("dqn", capacity=10_000).train()


@pytest.mark.parametrize("env", ["CartPole-v1", "pettingzoo:graftrl_multiagent:CartPoles"])
def test_a_run_that_never_updates_says_so(env, caplog):
    small("dqn", env).train()
    assert "no update" not in caplog.text
    small("dqn", env, learning_starts=1000).train()
    assert "made no update in its" in caplog.text


def test_mistaken_parts_are_named():
    class WithoutQ(DQNModule):
        def forward(self, batch):
            return {"dist": super().forward(batch)["dist"]}

    with pytest.raises(GraftError, match="needs 'q' from the module"):
        small("dqn", module=WithoutQ).train()
    with pytest.raises(GraftError, match="needs a `collate`"):
        small("dqn", buffer="item-replay", batch_size=2, learning_starts=2).train()
