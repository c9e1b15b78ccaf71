import json

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import command_line
import graftrl
from graftrl_offline import BCLearner, MinariCollector, record
from helpers import VECTOR, Counting, Logits, Sampling, assert_same_state, small_ppo


def balance(obs):
    return int(obs[2] + 0.3 * obs[3] + 0.01 * obs[0] + 0.05 * obs[1] > 0)


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minari") / "cartpole" / "balanced-v0"
    played = record(balance, folder, env="CartPole-v1", env_kwargs={"max_episode_steps": 200}, episodes=10, seed=0)
    assert played.returns == [200] * 10
    return folder


def written(folder, *episodes, data_format="hdf5"):
    """A dataset made by Minari alone. Each episode changes one of three steps that counts from 0 to 3."""
    storage = MinariStorage.new(folder, VECTOR, spaces.Discrete(2, start=5), data_format=data_format)
    storage.update_metadata({"dataset_id": "counting-v0", "minari_version": minari.__version__})
    usual = {
        "observations": np.arange(4, dtype=np.float32)[:, None],
        "actions": np.array([5, 6, 5]),
        "rewards": [1.0, 2.0, 3.0],
        "terminations": [False, False, True],
        "truncations": [False] * 3,
    }
    storage.update_episodes([EpisodeBuffer(**usual | changes) for changes in episodes])
    return folder


def rollout_from(data, **settings):
    with graftrl.make("bc", data=data, gamma=0.5, seed=0, **settings) as run:
        return run.collector.collect(run.module)


def test_the_worked_cloning_loss():
    learner = BCLearner(Logits(graftrl.Spaces(spaces.Box(-9, 0, (2,)), spaces.Discrete(2))))
    obs = torch.tensor([[0.5, 0.5], [0.75, 0.25]]).log()
    batch = {"obs": obs, "action": torch.tensor([0, 1]), "weight": torch.tensor([1.0, 3.0])}
    learner.update(batch)
    assert learner.metrics()["loss"] == pytest.approx((np.log(2) + 3 * np.log(4)) / 4)
    with pytest.raises(graftrl.GraftError, match="dagger"):
        learner.update(batch | {"expert_action": batch["action"]})


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_an_episode_that_just_stops_is_truncated_and_keeps_its_last_observation(tmp_path, data_format):
    rollout = rollout_from(written(tmp_path, {"terminations": [False] * 3}, data_format=data_format))
    flat = {name: column.flatten().tolist() for name, column in rollout.items()}
    assert (flat["obs"], flat["next_obs"], flat["action"]) == ([0, 1, 2], [1, 2, 3], [0, 1, 0])
    assert (flat["truncated"], flat["discount"]) == ([False, False, True], [0.5] * 3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"observations": np.zeros((3, 1), np.float32)}, "episode 1: it has 3 steps and 3 observations, but needs 4"),
        ({"rewards": [0.0, np.nan, 0.0]}, "episode 1, step 1: the reward is not finite"),
        ({"actions": np.array([5, 5, 7])}, r"episode 1, step 2: the action .* not in Discrete\(2, start=5\)"),
        ({"infos": {"action_mask": np.ones((4, 2))}}, "episode 1: only some episodes have an action_mask"),
        ({"infos": {"action_mask": np.eye(2)[[0] * 4]}}, "episode 1, step 1: the mask does not allow"),
    ],
)
def test_a_bad_episode_is_named(tmp_path, fault, message):
    with pytest.raises(graftrl.GraftError, match=message):
        rollout_from(written(tmp_path, {}, fault))


def test_a_dataset_cannot_have_code_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    file = written(tmp_path / "set", {}) / "metadata.json"
    spec = gymnasium.envs.registration.EnvSpec("Planted-v0", "planted:Env").to_json()
    metadata = json.loads(file.read_text()) | {"env_spec": spec}
    file.write_text(json.dumps(metadata))
    with pytest.raises(graftrl.GraftError, match="Give one, as env=ID"):
        graftrl.make("bc", data=file.parent).evaluate()
    file.write_text(json.dumps({name: value for name, value in metadata.items() if name != "action_space"}))
    with pytest.raises(graftrl.GraftError, match="does not state its spaces"):
        graftrl.make("bc", data=file.parent)
    assert not (tmp_path / "marker").exists()


def test_minari_reads_a_recording_and_its_env_repeats_it(demonstrations, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(demonstrations.parent.parent))
    dataset = minari.load_dataset("cartpole/balanced-v0")
    episode, env = dataset[3], dataset.recover_environment()
    assert (dataset.total_episodes, dataset.total_steps, env.spec.max_episode_steps) == (10, 2000, 200)
    assert episode.actions.tolist() == [balance(obs) for obs in episode.observations[:-1]]
    env.reset()
    env.unwrapped.state = episode.observations[-2]
    assert env.step(episode.actions[-1])[0] == pytest.approx(episode.observations[-1], abs=1e-5)
    assert len(rollout_from("cartpole/balanced-v0")["valid"]) == 2000
    assert len(rollout_from(dataset.filter_episodes(lambda episode: episode.id < 2))["valid"]) == 400


def test_a_clone_plays_as_well_as_its_teacher_and_starts_ppo(demonstrations, tmp_path):
    with graftrl.make("bc", data=demonstrations, epochs=30, normalize="obs", out=tmp_path, seed=0, quiet=True) as run:
        assert run.train().steps == 30 * 2000
    assert graftrl.evaluate(tmp_path).mean > 190
    with graftrl.make("ppo", "CartPole-v1", init_from=tmp_path, normalize="obs", seed=0) as online:
        assert online.evaluate().mean > 190
    assert record(tmp_path, tmp_path / "again", episodes=2).lengths == graftrl.evaluate(tmp_path, episodes=2).lengths


def test_resuming_in_mid_pass_changes_nothing(demonstrations, tmp_path):
    settings = {"data": demonstrations, "steps": 5000, "rollout_steps": 500, "seed": 0, "quiet": True}
    whole = graftrl.make("bc", **settings).train()
    graftrl.make("bc", out=tmp_path, **settings).train(until=2700)
    assert_same_state(graftrl.load(tmp_path, quiet=True).train().state_dict(), whole.state_dict())


def test_a_recurrent_state_is_the_modules_own_and_starts_again_with_each_episode(tmp_path):
    class Sum(Logits):
        def initial_state(self):
            return torch.zeros(1)

        def forward(self, batch):
            return {"state": batch["state"] + batch["obs"] + 1}

    collector = MinariCollector(data=written(tmp_path, {}, {}))
    rollout = collector.collect(Sum(collector.spaces))
    assert rollout["state"].flatten().tolist() == [0, 1, 3] * 2
    assert rollout["next_state"].flatten().tolist() == [1, 3, 6] * 2


def test_nested_spaces_and_images_survive_recording_exactly(tmp_path):
    seen = spaces.Dict(image=spaces.Box(0, 255, (32, 32), np.uint8), kind=spaces.Discrete(3, start=-1))
    done = spaces.Tuple([spaces.Box(10, 20, (2,)), spaces.MultiDiscrete([2, 3])])
    shown = []

    def expert(obs):
        shown.append(obs["image"].copy())
        return np.array([15, 20], np.float32), np.array([1, obs["kind"] + 1])

    record(expert, tmp_path / "set", env=lambda: Sampling(seen, done), episodes=1, seed=1)
    assert (minari.MinariDataset(tmp_path / "set" / "data")[0].actions[0] == [15, 20]).all()
    rollout = rollout_from(tmp_path / "set")
    assert np.array_equal(rollout["obs"]["image"][:, 0], shown[-len(rollout["valid"]) :])
    assert (rollout["action"][0] == torch.tensor([0, 1])).all()
    assert torch.equal(rollout["action"][1][..., 1], rollout["obs"]["kind"] + 1)


def test_masks_and_unscaled_rewards_are_recorded(tmp_path):
    class Masked(Counting):
        def action_masks(self):
            return np.arange(2) == self.count[0] % 2

    small_ppo(Masked, steps=32, out=tmp_path / "run").train()
    record(tmp_path / "run", tmp_path / "set", env=Masked, episodes=1, deterministic=False)
    rollout = rollout_from(tmp_path / "set")
    assert rollout["action_mask"][:, 0].tolist() == [[True, False], [False, True], [True, False]]
    assert (rollout["action"].flatten().tolist(), rollout["reward"].flatten().tolist()) == ([0, 1, 0], [1, 1, 1])


def test_a_recording_overwrites_nothing_and_leaves_nothing_if_it_fails(tmp_path, demonstrations):
    with pytest.raises(graftrl.GraftError, match="never overwritten"):
        record(balance, demonstrations, env="CartPole-v1")
    with pytest.raises(ZeroDivisionError):
        record(lambda obs: 1 // 0, tmp_path / "set", env="CartPole-v1")
    assert not list(tmp_path.iterdir())


def test_recording_on_the_command_line(tmp_path):
    small_ppo(steps=32, out=tmp_path / "run").train()
    _, printed, _ = command_line.run("record", tmp_path / "run", "--out", tmp_path / "set", "--episodes", 3)
    lengths = [len(episode) for episode in minari.MinariDataset(tmp_path / "set" / "data")]
    assert lengths == graftrl.evaluate(tmp_path / "run", episodes=3).lengths
    assert f"Wrote {sum(lengths):,} steps" in printed


def test_a_function_cannot_be_recorded_as_stochastic(tmp_path):
    with pytest.raises(graftrl.GraftError, match="cannot be made stochastic"):
        record(balance, tmp_path / "demos", env="CartPole-v1", deterministic=False)
