import contextlib
import json
import os
import pickle
import resource
import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeReward

import graftrl
import graftrl_dqn
from graftrl import GraftError, checkpoint, run_folder
from helpers import Counting, assert_same_state, small_ppo

FORMAT_1 = Path(__file__).parent / "format-1"


def lines(run):
    return [json.loads(line) | {"seconds": 0} for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"lr": "1e-3..0"}),
        ("Pendulum-v1", {"memory": "lstm", "sequence_length": 4}),
        ("CartPole-v1", {"episodes": 3, "rollout_steps": ..., "steps": 1200}),
        ("FrozenLake-v1", {}),
    ],
)
def test_resuming_changes_nothing(tmp_path, env, settings, notices):
    settings = {"steps": 640} | settings
    unbroken = small_ppo(env, out=tmp_path / "unbroken", **settings).train()
    small_ppo(env, **settings).train(until=320).save(tmp_path / "broken")
    torch.manual_seed(123)
    resumed = graftrl.load(tmp_path / "broken", quiet=True).train()
    assert_same_state(resumed.state_dict(), unbroken.state_dict())
    assert lines(tmp_path / "broken") == lines(tmp_path / "unbroken")
    assert notices() == []


def test_training_leaves_the_callers_stream_and_threads_alone():
    before = torch.get_rng_state()
    small_ppo(threads=2).train()
    assert torch.equal(before, torch.get_rng_state())
    assert torch.get_num_threads() == 1


class Unrepeatable(Counting):
    def reset(self, **keywords):
        super().reset(**keywords)
        self.count[0] = -np.random.default_rng().random() - 100
        return self.count, {}


@pytest.mark.parametrize(
    ("env", "settings"),
    [(Unrepeatable, {}), ("CartPole-v1", {"vector": "native"}), ("CartPole-v1", {"wrappers": NormalizeReward})],
)
def test_an_env_that_cannot_be_brought_back_starts_anew_and_says_so(tmp_path, env, settings, notices):
    class Hearing(graftrl.RolloutBuffer):
        cuts = 0

        def cut(self):
            self.cuts += 1

    small_ppo(env, out=tmp_path, buffer=Hearing, **settings).train(until=64)
    resumed = graftrl.load(tmp_path, env=env, buffer=Hearing, quiet=True, **settings)
    assert resumed.buffer.cuts == 1
    assert "new episodes start" in notices()[0]
    assert resumed.train().steps >= 256


def test_the_last_few_and_the_best_are_kept(tmp_path):
    scores = iter([1, 9, 2, 3, 4, 5, 6, 7])
    settings = {"eval_every": 32, "eval_episodes": 1, "checkpoint_every": 32, "keep_checkpoints": 2}
    small_ppo(Counting, eval_env=lambda: Counting(next(scores)), out=tmp_path, **settings).train()
    assert [path.name.partition("step")[2] for path in run_folder.checkpoints(tmp_path)] == ["64", "224", "256"]
    assert [line["eval_return"] for line in lines(tmp_path)][:3] == [1, 9, 2]
    best = graftrl.load(tmp_path, "best", env=Counting, eval_env=None)
    assert (best.steps, best.folder) == (64, None)
    assert_same_state(graftrl.load_policy(tmp_path / "best").module.state_dict(), best.module.state_dict())


def test_a_checkpoint_that_was_asked_for_is_never_dropped(tmp_path):
    algo = small_ppo(out=tmp_path, checkpoint_every=32, keep_checkpoints=1)
    asked_for = algo.train(until=32).save()
    algo.train()
    assert graftrl.load(asked_for).steps == 32
    assert len(run_folder.checkpoints(tmp_path)) == 2


def test_a_new_folder_gets_its_own_best(tmp_path):
    scores = iter([9, 1])
    env = {"env": Counting, "eval_env": lambda: Counting(next(scores))}
    small_ppo(**env, eval_every=32, eval_episodes=1, out=tmp_path / "old").train(until=32)
    graftrl.load(tmp_path / "old", out=tmp_path / "new", **env).train(until=64)
    assert run_folder.open_checkpoint(tmp_path / "new", "best")["run"]["steps"] == 64


@pytest.mark.parametrize("fault", [{"callbacks": lambda *_: 1 / 0}, {"eval_env": lambda: 1 / 0, "eval_every": 1}])
def test_a_failed_callback_or_evaluation_loses_no_training(tmp_path, fault):
    with pytest.raises(ZeroDivisionError):
        small_ppo(out=tmp_path, **fault).train()
    resumed = graftrl.load(tmp_path, eval_env=None)
    assert resumed.steps == resumed.history[-1]["steps"] == 32


def test_a_run_that_fails_at_once_leaves_its_folder_free(tmp_path):
    with pytest.raises(GraftError, match="needs a `loss`"):
        small_ppo(out=tmp_path, learner=graftrl.Learner).train()
    assert small_ppo(out=tmp_path).train().steps == 256


def test_a_finished_run_takes_a_larger_budget_and_records_changes(tmp_path):
    small_ppo(out=tmp_path, steps=64).train()
    resumed = graftrl.load(tmp_path, steps=128, lr=0, quiet=True)
    before = resumed.module.actor[0].weight.clone()
    assert resumed.train().steps == 128
    assert torch.equal(resumed.module.actor[0].weight, before)
    assert [line.get("changed") for line in lines(tmp_path)] == [None, None, {"steps": 128, "learner.lr": 0}, None]
    assert graftrl.make(config=tmp_path / "config.toml").config.steps == 128
    with pytest.raises(GraftError, match="cannot serve another"):
        graftrl.make("vpg", config=tmp_path / "config.toml")
    for change, message in (
        ({"seed": 5}, "no effect"),
        ({"hidden": 9}, "does not fit this module"),
        ({"env": "Acrobot-v1"}, "was made for"),
    ):
        with pytest.raises(GraftError, match=message):
            graftrl.load(tmp_path, **change)


def test_init_from_takes_the_weights_alone(tmp_path):
    trained = small_ppo(out=tmp_path).train()
    fresh = small_ppo(init_from=tmp_path, seed=1)
    assert_same_state(fresh.module.state_dict(), trained.module.state_dict())
    assert (fresh.steps, fresh.learner.updates) == (0, 0)


def test_init_from_reaches_the_targets_of_an_algorithm_that_makes_its_own_parts(tmp_path):
    class ByHand(graftrl_dqn.DQN):
        def setup(self):
            self.collector = self.settings.build("collector", self.context)
            self.module = self.settings.build("module", self.collector.spaces, self.context)
            self.learner = self.settings.build("learner", self.module, self.context)
            self.buffer = self.settings.build("buffer", self.context)

    first = graftrl.make("dqn", "CartPole-v1", seed=0)
    second = graftrl.make(ByHand, "CartPole-v1", seed=1, init_from=first.save(tmp_path))
    assert_same_state(second.learner.target.network.state_dict(), first.module.state_dict())


def test_an_existing_run_is_never_overwritten(tmp_path):
    first, late = small_ppo(out=tmp_path / "run"), small_ppo(out=tmp_path / "run")
    first.train(until=32)
    stale = graftrl.load(tmp_path / "run")
    first.train()
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for attempt, message in (
        (lambda: small_ppo(out=tmp_path / "run"), "never overwritten"),
        (lambda: small_ppo().save(tmp_path / "run"), "never overwritten"),
        (lambda: small_ppo().save(tmp_path), "never overwritten"),
        (lambda: small_ppo(out=tmp_path / "notes.txt"), "never overwritten"),
        (late.train, "never overwritten"),
        (stale.train, "has gone on since"),
    ):
        with pytest.raises(GraftError, match=message):
            attempt()
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past this size fail, as they do on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(("size", "file"), [(8000, "checkpoint"), (1500, "metrics.jsonl")])
def test_a_write_that_fails_halfway_loses_only_the_work_since_the_last_checkpoint(tmp_path, size, file):
    algo = small_ppo(out=tmp_path / "run").train(until=64)
    with files_limited_to(size), pytest.raises(GraftError, match=f"Cannot write .*{file}"):
        algo.train()
    resumed = graftrl.load(tmp_path / "run", quiet=True)
    assert resumed.steps == 64
    assert_same_state(resumed.train().state_dict(), small_ppo(out=tmp_path / "unbroken").train().state_dict())
    assert lines(tmp_path / "run") == lines(tmp_path / "unbroken")


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("state.json", lambda content: content[:200], "damaged"),
        ("state.json", lambda content: content.replace(b'"steps": 256', b'"steps": 257'), "damaged"),
        ("state.json", lambda content: content.replace(b'"format": 1', b'"format": 99'), "newer graftrl"),
        ("tensors.safetensors", lambda content: content[:-100], "damaged"),
        ("tensors.safetensors", flip_last_byte, "damaged"),
    ],
)
def test_a_damaged_or_newer_checkpoint_says_which(tmp_path, file, spoil, message):
    saved = small_ppo().train().save(tmp_path) / file
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(GraftError, match=message):
        graftrl.load(tmp_path)


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("file", ["state.json", "tensors.safetensors"])
def test_a_planted_pickle_is_refused(tmp_path, file):
    (small_ppo().save(tmp_path / "run") / file).write_bytes(pickle.dumps(Planted(tmp_path / "marker")))
    with pytest.raises(GraftError, match="damaged"):
        graftrl.load(tmp_path / "run", trust=True)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "setting",
    ["algorithm", "module.type", "module.encoder", "learner.type", "collector.env", "collector.wrappers"],
)
@pytest.mark.parametrize("source", ["planted", "{folder}/planted.py"])
def test_code_that_a_checkpoint_names_is_not_imported(tmp_path, monkeypatch, setting, source):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    algo = small_ppo()
    named = {setting: source.format(folder=tmp_path) + ":Thing-v0"}
    state = {"settings": algo.settings.dump() | named, "spaces": algo.module.spaces.dump()} | algo.state_dict()
    checkpoint.write(tmp_path / "planted-checkpoint", state)
    with pytest.raises(GraftError, match="trust=True"):
        graftrl.load(tmp_path / "planted-checkpoint")
    for opener in (graftrl.load_policy, graftrl.evaluate):
        with contextlib.suppress(GraftError):
            opener(tmp_path / "planted-checkpoint")
    assert not (tmp_path / "marker").exists()


def test_any_plain_state_is_kept_and_a_shared_tensor_is_stored_once(tmp_path):
    shared = torch.arange(6.0)
    state = {
        "nest": {1: (shared, [shared, shared[1:3]]), "$tensor": None, (2, "a"): 2**100},
        "arrays": [np.array(True), np.zeros((0, 2), np.uint16), np.arange(6).reshape(2, 3).T, np.arange(3)[::-1]],
    }
    checkpoint.write(tmp_path / "saved", state)
    saved = checkpoint.Checkpoint(tmp_path / "saved")
    assert_same_state({name: saved[name] for name in state}, state)
    assert (tmp_path / "saved" / "tensors.safetensors").read_bytes().count(shared.numpy().tobytes()) == 1
    with pytest.raises(GraftError, match="Cannot save part/items/0: it is a set"):
        checkpoint.write(tmp_path / "other", {"part": {"items": [set()]}})


def test_a_checkpoint_of_format_1_loads_acts_and_resumes(tmp_path, notices):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    action, state = graftrl.load_policy(run).act(expected["obs"])
    np.testing.assert_allclose(action, expected["action"], rtol=1e-4)
    np.testing.assert_allclose(state, expected["state"], rtol=1e-4)
    resumed = graftrl.load(run, quiet=True)
    assert (resumed.steps, resumed.learner.updates) == (64, 8)
    assert [line["steps"] for line in resumed.train().history] == [32, 64, 96, 128]
    assert gymnasium.make("Pendulum-v1").action_space == resumed.module.spaces.action
