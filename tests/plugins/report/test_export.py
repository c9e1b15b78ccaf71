import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import graftrl
from graftrl import GraftError, testing
from graftrl_report import export
from helpers import Sampling, small_ppo


def exported(algorithm, tmp_path, **options):
    algorithm.train().save(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "policy.onnx", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["policy.onnx", "run"]
    assert b"exporting.py" not in (tmp_path / "policy.onnx").read_bytes()  # No path or source goes out with it.
    return onnxruntime.InferenceSession(tmp_path / "policy.onnx"), graftrl.load_policy(tmp_path / "run", **options)


def test_normalisation_and_scaling_are_inside(tmp_path):
    def env():
        return Sampling(spaces.Box(90, 110, (3,)), spaces.Box(10, 20, (2,)))

    session, policy = exported(small_ppo(env, lr=3e-2), tmp_path)
    obs = np.random.default_rng(0).uniform(90, 110, (50, 3)).astype(np.float32)
    [actions] = session.run(["action"], {"obs": obs})
    np.testing.assert_allclose(actions, policy.act(obs), rtol=1e-5)
    assert 10 <= actions.min() < actions.max() - 0.5 < actions.max() <= 20


def test_images_are_converted_inside_and_sac_is_squashed(tmp_path):
    def env():
        return Sampling(spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Box(10, 20, (2,)))

    session, policy = exported(
        graftrl.make("sac", env, hidden=64, capacity=300, steps=1, iteration_steps=1, seed=0), tmp_path
    )
    obs = np.random.default_rng(0).integers(256, size=(5, 36, 40, 3), dtype=np.uint8)
    [actions] = session.run(["action"], {"obs": obs})
    assert np.abs(actions - policy.act(obs)).max() < 0.01 * actions.std(0).min()


def test_masks_and_memory_are_inside(tmp_path):
    run = small_ppo(testing.Noise, env_kwargs={"actions": "masked"}, memory="lstm", memory_size=4, lr=3e-2)
    session, policy = exported(run, tmp_path)
    env, taken = testing.Noise("masked"), set()
    carried = np.full((1, 8), 7, np.float32)  # At an episode's start, what is passed does not matter.
    for episode in range(10):
        (obs, info), state, over = env.reset(seed=episode), None, False
        while not over:
            inputs = {"obs": obs[None], "action_mask": info["action_mask"][None], "state": carried}
            action, carried = session.run(["action", "next_state"], inputs | {"episode_start": [state is None]})
            wanted, state = policy.act(obs, info["action_mask"], state)
            assert action.tolist() == [wanted]
            np.testing.assert_allclose(carried[0], state, atol=1e-5)
            taken.add(wanted)
            obs, _, terminated, truncated, info = env.step(wanted)
            over = terminated or truncated
    assert len(taken) > 1


def test_nested_spaces_become_named_inputs_and_outputs(tmp_path):
    seen = {"cell": spaces.Discrete(3, start=-1), "pair": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, ())])}
    observations = spaces.Dict(seen | {"secret": spaces.Box(0, 1, (2,))})
    actions = spaces.Dict(gear=spaces.MultiDiscrete([2, 3], start=[5, -1]), push=spaces.Box(-4, 0, (1,)))
    session, policy = exported(small_ppo(lambda: Sampling(observations, actions), critic_only="secret"), tmp_path)
    assert [given.name for given in session.get_inputs()] == ["obs.cell", "obs.pair.0", "obs.pair.1"]
    cell, flags, level = np.array([-1, 0, 1, 1]), np.array([[0, 1], [1, 1], [0, 0], [1, 0]]), np.float32([0, 0.3, 1, 1])
    gear, push = session.run(
        ["action.gear", "action.push"], {"obs.cell": cell, "obs.pair.0": flags, "obs.pair.1": level}
    )
    wanted = policy.act({"cell": cell, "pair": (flags, level)})
    assert gear.tolist() == wanted["gear"].tolist()
    np.testing.assert_allclose(push, wanted["push"], rtol=1e-5)


class Drifting(graftrl.RLModule):
    def setup(self):
        self.net = torch.nn.Linear(self.obs_size, self.dist_size)

    def forward(self, batch):
        return {"dist": self.distribution(self.net(0 * self.flat_obs(batch)) + np.random.default_rng().random(), batch)}


def test_a_file_that_acts_otherwise_is_not_kept(tmp_path):
    graftrl.make("vpg", lambda: gymnasium.make("Pendulum-v1"), module=Drifting, seed=0).save(tmp_path / "run")
    (tmp_path / "policy.onnx").write_text("earlier")
    with pytest.raises(GraftError, match="differs from the policy's"):
        export(tmp_path / "run", tmp_path / "policy.onnx", module=Drifting)
    assert (tmp_path / "policy.onnx").read_text() == "earlier"
    with pytest.raises(GraftError, match="importing that runs its code"):
        export(tmp_path / "run", tmp_path / "policy.onnx")
