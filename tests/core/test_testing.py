"""The bundled parts pass the conformance checks and the probes, and parts with a planted fault fail the right one."""

import numpy as np
import pytest
import torch
from torch import nn

import graftrl
from graftrl import GraftError, returns, testing, tree
from graftrl.capture import compiler
from graftrl.distributions import Categorical
from graftrl.registry import registry
from graftrl_dqn import DQNLearner
from graftrl_multiagent import CartPoles
from graftrl_ppo import PPOLearner

QUICK = {"skip": ["capture"]}
ALL_BUT_CAPTURE = ["shapes", "inputs", "rows", "masks", "weights", "truncation", "seeding", "saving"]


def faults(check, *arguments, **settings):
    with pytest.raises(testing.CheckFailed) as failure:
        check(*arguments, **settings)
    return failure.value.faults


UNMASKED = [name for name in ALL_BUT_CAPTURE if name != "masks"]
WHOLE_RUNS = ["seeding", "saving"]
LOG = {"data": {"action": [0, 1, 2, 1] * 20, "reward": [0, 1] * 40, "x": list(range(80))}, "features": "x"}
STAGES = {"stages": {"only": {"steps": 10_000, "losses": "ppo"}}, "rollout_steps": 8}
BUNDLED = [
    *[(name, {}, ALL_BUT_CAPTURE) for name in ("vpg", "ppo", "reinforce", "dqn")],
    *[(name, {}, UNMASKED) for name in ("sac", "td3")],
    ("ppo", {"actions": ["masked"], "memory": "gru"}, ALL_BUT_CAPTURE),
    ("ppo", {"env": "CartPole-v1"}, UNMASKED),
    ("dqn", {"actions": ["masked"], "n_step": 3, "sampler": "prioritized"}, ALL_BUT_CAPTURE),
    ("vpg", {"actions": ["discrete"], "learner": "bc"}, UNMASKED),
    ("ppo", {"actions": ["discrete"], "learner": "dagger", "collector": "teaching", "expert": lambda obs: 0}, UNMASKED),
    ("pipeline", {"actions": ["masked"], **STAGES}, ["shapes", "inputs", "rows", "masks", *WHOLE_RUNS]),
    ("shared-encoder-vpg", {}, WHOLE_RUNS),
    ("ppo", {"env": CartPoles}, WHOLE_RUNS),
    ("bc", LOG, WHOLE_RUNS),
    ("reinforce", LOG, WHOLE_RUNS),
]


@pytest.mark.parametrize(("algorithm", "settings", "checks"), BUNDLED)
def test_bundled_algorithms_conform(algorithm, settings, checks):
    assert testing.check_algorithm(algorithm, **QUICK, **settings) == checks


def test_every_algorithm_of_the_root_distribution_is_checked():
    entries = [entry for entry in registry().entries if (entry.package, entry.kind) == ("graftrl", "algorithm")]
    assert {entry.name for entry in entries} <= {name for name, *_ in BUNDLED}


def test_a_buffer_of_whole_rollouts_conforms():
    def side_by_side(rollouts):
        return tree.gather(lambda columns: torch.cat(columns, 1), rollouts)

    assert len(testing.check_buffer("item-replay", collate=side_by_side, batch_size=2)) == 6


class Sound(graftrl.RLModule):
    def setup(self):
        self.net = nn.Linear(self.obs_size, self.dist_size + 1)

    def outputs(self, batch):
        return self.net(self.flat_obs(batch))

    def forward(self, batch):
        outputs = self.outputs(batch)
        return {"dist": self.distribution(outputs[..., 1:], batch), "value": outputs[..., 0]}


class ColumnOfValues(Sound):
    def forward(self, batch):
        return super().forward(batch) | {"value": self.outputs(batch)[..., :1]}


class WritesItsInput(Sound):
    def forward(self, batch):
        batch["scratch"] = self.flat_obs(batch)
        return super().forward(batch)


class SoftmaxOverRows(Sound):
    def outputs(self, batch):
        return super().outputs(batch).softmax(0)


class IgnoresMasks(Sound):
    def forward(self, batch):
        return {"dist": Categorical(self.outputs(batch)[..., 1:])}


class NumPyWeights(Sound):
    def setup(self):
        super().setup()
        self.net.bias.data += np.random.default_rng().normal()


class LayersInAList(Sound):
    def setup(self):
        self.layers = [nn.Linear(self.obs_size, self.dist_size + 1)]

    def outputs(self, batch):
        return self.layers[0](self.flat_obs(batch))


class MemoryCrossesEpisodes(Sound):
    def initial_state(self):
        return torch.zeros(self.dist_size + 1)

    def forward(self, batch):
        steps = self.outputs(batch)
        state = batch["state"] + steps if steps.dim() == 2 else batch["state"][0] + steps.cumsum(0)
        return {"dist": self.distribution(state[..., 1:], batch), "state": state}


@pytest.mark.parametrize(
    ("module", "check", "advice"),
    [
        (ColumnOfValues, "shapes", "value has shape [1, 1]"),
        (WritesItsInput, "inputs", "'scratch'"),
        (SoftmaxOverRows, "rows", "softmax"),
        (MemoryCrossesEpisodes, "rows", "unroll"),
        (IgnoresMasks, "masks", "self.distribution"),
        (NumPyWeights, "seeding", "net.bias"),
        (LayersInAList, "saving", "nn.ModuleList"),
    ],
)
def test_a_faulty_module_fails_one_check(module, check, advice):
    found = faults(testing.check_module, module, actions=["discrete", "masked"])
    assert list(found) == [check]
    assert advice in found[check]
    assert module.__name__ in found[check]


class Gradient(graftrl.Learner):
    def advantage(self, rollout):
        return returns.discounted(rollout, self.gamma)

    def prepare(self, rollout):
        return rollout | {"advantage": self.advantage(rollout)}

    def loss(self, batch):
        return -self.module(batch)["dist"].log_prob(batch["action"]) * batch["advantage"]


def gradient_with(advantage):
    return type("Planted", (Gradient,), {"advantage": lambda self, rollout: advantage(rollout, self.gamma)})


def never(rollout, *flags):
    return rollout | {flag: torch.zeros_like(rollout[flag]) for flag in flags}


class Averages(Gradient):
    def loss(self, batch):
        return super().loss(batch).mean()


class ScalesInPlace(Gradient):
    def loss(self, batch):
        batch["advantage"] *= 0.5
        return super().loss(batch)


class WeighsTwice(Gradient):
    def loss(self, batch):
        return super().loss(batch) * batch["weight"]


class CountsInPython(Gradient):
    def setup(self):
        self.calls = 0

    def prepare(self, rollout):
        self.calls += 1
        return rollout | {"advantage": self.advantage(rollout) - self.calls}


class TimeLimitEnds(PPOLearner):
    def prepare(self, rollout):
        return super().prepare(rollout | {"discount": rollout["discount"] * ~rollout["truncated"]})


class NeverEnds(DQNLearner):
    def loss(self, batch):
        return super().loss(batch | {"discount": torch.full_like(batch["discount"], self.gamma)})


def centred(rollout, gamma, rows):
    total = returns.discounted(rollout, gamma)
    return total - total[rows].mean()


@pytest.mark.parametrize(
    ("learner", "algorithm", "check", "advice"),
    [
        (Averages, "vpg", "shapes", "Leave out the .mean()"),
        (ScalesInPlace, "vpg", "inputs", "'advantage'"),
        (gradient_with(lambda r, g: centred(r, g, r["valid"])), "vpg", "weights", "weight 0"),
        (gradient_with(lambda r, g: centred(r, g, r["weight"] > 0)), "vpg", "weights", "row twice"),
        (gradient_with(lambda r, g: returns.discounted(r | {"valid": r["valid"] | True}, g)), "vpg", "weights", "padd"),
        (WeighsTwice, "vpg", "weights", "tripling"),
        (gradient_with(lambda r, g: returns.discounted(never(r, "truncated"), g)), "vpg", "truncation", "truncated,"),
        (TimeLimitEnds, "ppo", "truncation", "time limit"),
        (NeverEnds, "dqn", "truncation", "has terminated"),
        (gradient_with(lambda r, g: r["reward"] + np.random.default_rng().normal()), "vpg", "seeding", "one seed"),
        (CountsInPython, "vpg", "saving", "nn.Buffer"),
    ],
)
def test_a_faulty_learner_fails(learner, algorithm, check, advice):
    others = [name for name in ALL_BUT_CAPTURE if name != check]
    assert advice in faults(testing.check_learner, learner, algorithm, actions=["discrete"], skip=others)[check]


def test_the_parts_that_the_faults_are_planted_in_pass():
    assert testing.check_learner(Gradient, "vpg", module=Sound, actions=["discrete"], **QUICK)
    assert testing.check_module(Sound) == ["shapes", "inputs", "rows", "masks", "seeding", "saving"]
    assert testing.check_buffer(Everything) == ["shapes", "rows", "weights", "truncation", "seeding", "saving"]


def test_code_that_cannot_be_captured_fails_with_the_reason():
    class Branches(Sound):
        def outputs(self, batch):
            outputs = super().outputs(batch)
            return outputs if outputs.abs().max() < 1e9 else -outputs

    found = faults(testing.check_algorithm, "vpg", module=Branches, actions=["discrete"], skip=ALL_BUT_CAPTURE)
    assert list(found) == ["capture"]
    assert "cannot be captured" in found["capture"]


def test_compiled_ppo_passes_and_a_faulty_compiler_does_not(monkeypatch):
    # These sizes give the graphs that the Optuna example compiles too.
    usual = {"env": "CartPole-v1", "hidden": (64, 64), "num_envs": 8, "rollout_steps": 256, "batch_size": 64}
    assert testing.check_algorithm("ppo", skip=ALL_BUT_CAPTURE, epochs=1, **usual) == ["capture"]

    def twice(*arguments, program=compiler.program):
        run = program(*arguments)
        return lambda inputs: [run(list(inputs)), run(inputs)][-1]

    monkeypatch.setattr(compiler, "program", twice)
    found = faults(testing.check_algorithm, "ppo", skip=ALL_BUT_CAPTURE, epochs=1, **usual)
    assert "from eager ones" in found["capture"]


class Everything(graftrl.Buffer):
    def setup(self):
        self.rows = None

    def add(self, item, *, version=0):
        rows = tree.map(lambda column: column.flatten(0, 1), item)
        self.rows = rows if self.rows is None else tree.gather(torch.cat, [self.rows, rows])

    def draw(self, rng):
        index = torch.from_numpy(rng.integers(len(self.rows["valid"]), size=32))
        return tree.map(lambda column: column[index], self.rows)

    def batches(self, *, version=0):
        yield self.draw(self.rng)

    def state_dict(self):
        return super().state_dict() | {"rows": self.rows}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.rows = state["rows"]


def buffer_with(change):
    return type("Planted", (Everything,), {"batches": lambda self, version: [change(self, self.draw(self.rng))]})


class Forgets(Everything):
    state_dict, load_state_dict = graftrl.Buffer.state_dict, graftrl.Buffer.load_state_dict


@pytest.mark.parametrize(
    ("buffer", "check", "advice"),
    [
        (buffer_with(lambda _, b: {k: v for k, v in b.items() if k != "own"}), "shapes", "a column of the user's"),
        (buffer_with(lambda _, b: b | {"reward": b["reward"][:, None]}), "shapes", "[32, 1]"),
        (buffer_with(lambda _, b: b | {"action": b["action"].roll(1)}), "rows", "another row's 'action'"),
        (buffer_with(lambda _, b: b | {"weight": torch.ones(32)}), "weights", "padding"),
        (buffer_with(lambda _, b: b | {"weight": b["valid"].float()}), "weights", "Multiply"),
        (buffer_with(lambda _, b: b | {"next_obs": b["obs"] + 3}), "truncation", "its own episode"),
        (buffer_with(lambda _, b: b | {"discount": b["discount"] * ~b["truncated"]}), "truncation", "time limit"),
        (buffer_with(lambda self, _: self.draw(np.random.default_rng())), "seeding", "self.rng"),
        (Forgets, "saving", "state_dict"),
    ],
)
def test_a_faulty_buffer_fails(buffer, check, advice):
    assert advice in faults(testing.check_buffer, buffer)[check]


def test_mistakes_in_the_call_are_not_faults():
    with pytest.raises(GraftError, match="Did you mean 'capture'"):
        testing.check_module(Sound, skip=["captur"])
    with pytest.raises(GraftError, match="Did you mean 'hidden'"):
        testing.check_algorithm("ppo", hiden=8)
    with pytest.raises(GraftError, match="DQN needs Discrete"):
        testing.check_algorithm("dqn", actions=["continuous"])


def test_a_crash_is_reported_with_its_place():
    class Crashes(Sound):
        def forward(self, batch):
            return batch["observation"]

    assert "KeyError('observation') at " + __file__ in faults(testing.check_module, Crashes)["shapes"]


@pytest.mark.parametrize(("algorithm", "only"), [("dqn", ["termination"]), ("td3", ["delay"])])
def test_sound_algorithms_learn_the_probes(algorithm, only):
    assert min(testing.probe(algorithm, only=only).values()) > 0.9


class Blind(Sound):
    def outputs(self, batch):
        return self.net(0 * self.flat_obs(batch))


@pytest.mark.parametrize(
    ("probe", "algorithm", "fault"),
    [
        ("reward", "vpg", {"learner": gradient_with(lambda r, g: -returns.discounted(r, g))}),
        ("observation", "vpg", {"module": Blind}),
        ("delay", "vpg", {"learner": gradient_with(lambda r, g: r["reward"])}),
        ("discount", "vpg", {"learner": gradient_with(lambda r, g: returns.discounted(r, 1))}),
        ("termination", "dqn", {"learner": NeverEnds}),
    ],
)
def test_a_probe_finds_its_fault(probe, algorithm, fault):
    assert list(faults(testing.probe, algorithm, only=[probe], **fault)) == [probe]
