import multiprocessing
import os
import subprocess
import sys
import threading

import gymnasium
import pytest

import graftrl
from helpers import assert_same_state, small_ppo


def failing(how):
    class Unpicklable(Exception):
        def __init__(self):
            self.lock = threading.Lock()

    class Failing(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 3:
                if how == "exit":
                    os._exit(7)
                raise ZeroDivisionError("my own fault") if how == "raise" else Unpicklable()
            return super().step(action)

    return Failing


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ("raise", r"(?s)Env \d failed.*test_workers\.py.*in step.*my own fault"),
        ("odd", "Unpicklable"),
        ("exit", r"env 0 \(exit code 7"),
    ],
)
def test_a_failed_worker_is_a_named_error_and_leaves_no_child(how, named, tmp_path):
    algo = small_ppo(vector="subprocess", wrappers=failing(how))
    with pytest.raises(graftrl.GraftError, match=named):
        algo.train()
    assert multiprocessing.active_children() == []
    assert algo.save(tmp_path).exists()
    algo.close()


def test_subprocess_envs_train_and_resume_as_those_in_process_do(tmp_path):
    with small_ppo(vector="subprocess", out=tmp_path, steps=128) as first:
        first.train(until=64)
    with graftrl.load(tmp_path, quiet=True) as resumed, small_ppo(steps=128) as unbroken:
        assert_same_state(resumed.train().module.state_dict(), unbroken.train().module.state_dict())
    assert multiprocessing.active_children() == []


def test_the_callers_subprocess_envs_survive_an_evaluation():
    envs = gymnasium.make_vec("CartPole-v1", 1, "async", {"context": "spawn"})
    algo = small_ppo(envs, num_envs=...)
    assert len(algo.evaluate(2).returns) == 2
    assert algo.train(until=1).steps > 0
    envs.close()


UNGUARDED_SCRIPT = """
import pathlib, threading, time
import gymnasium.envs.classic_control, graftrl

pathlib.Path("shared_lock.py").write_text("import threading; lock = threading.Lock()")
import shared_lock

class Mine(gymnasium.envs.classic_control.CartPoleEnv):
    def __init__(self):
        with shared_lock.lock:
            super().__init__()

def hold_while_workers_start():
    shared_lock.lock.acquire()
    threading.Timer(0.5, shared_lock.lock.release).start()

def make():
    env = Mine()
    if not pathlib.Path("holding").exists() and pathlib.Path("probed").exists():
        pathlib.Path("holding").touch()
        hold_while_workers_start()
    pathlib.Path("probed").touch()
    return env

gymnasium.register("Mine-v0", make)
with graftrl.make("ppo", "Mine-v0", vector="subprocess", num_envs=2, rollout_steps=8, steps=16) as algo:
    print("steps", algo.train().steps)
"""


def test_workers_start_from_an_unguarded_script_while_a_lock_is_held(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout == "steps 16\n", done.stderr
    assert (tmp_path / "holding").exists()
