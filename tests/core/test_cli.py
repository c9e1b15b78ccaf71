import functools
import json
import os
import pty
import random
import re
import shlex
import signal
import subprocess
import sys
import time
import tomllib

import pytest

import command_line
import graftrl
from graftrl import run_folder
from helpers import assert_same_state, cli

SMALL = ["--env", "CartPole-v1", "--seed", "0", "num_envs=2", "rollout_steps=16", "epochs=1", "hidden=8,8"]


@pytest.fixture
def command(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return command_line.run


def test_train_eval_resume(command, tmp_path):
    status, out, err = command("train", "ppo", *SMALL, "--steps", "6.4e1", "lr=1e-3..0")
    assert status == 0
    assert re.fullmatch(r"(\d+/64 steps  return [\d.]+  [\d,]+ steps/s  \S+ left\n)+", err)
    [run] = (tmp_path / "runs").iterdir()
    assert tomllib.loads((run / "config.toml").read_text())["module"]["hidden"] == [8, 8]

    assert command("train", "--config", run / "config.toml", "--out", "again")[0] == 0
    assert_same_state(graftrl.load("again").state_dict(), graftrl.load(run).state_dict())

    report = json.loads(command(*shlex.split(out.partition("graftrl ")[2]), "--episodes", 3, "--json")[1])
    assert report["returns"] == graftrl.load(run).evaluate(3).returns

    assert "spent its budget" in command("resume", run)[1]
    assert command("resume", run, "--steps", 128)[0] == 0
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [line["steps"] for line in metrics] == [32, 64, 96, 128]
    assert {"seconds", "episode_return", "loss", "kl"} <= metrics[-1].keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train ppo --env CartPol-v1", "CartPole"),
        ("train pop --env CartPole-v1", "Did you mean 'ppo'"),
        ("train graftrl-gone/mine --env CartPole-v1", "No package 'graftrl-gone'"),
        ("train ppo --env CartPole-v1 epoch=3", "Did you mean 'epochs'"),
        ("train ppo --env CartPole-v1 --epoch 3", "Did you mean 'epochs'"),
        ("train ppo --env CartPole-v1 epochs", "name=value"),
        ("train ppo --env CartPole-v1 env_kwargs.gravty=3", "gravty"),
        ("train ppo --env CartPole-v1 device=cuda:99", "CUDA devices"),
        ("train ppo --env Pendulum-v1 vector=native", "no native vector env"),
        ("train ppo --env LunarLander-v3", "Box2D is not installed"),
        ("train ppo --env absent:Env-v0", "No module 'absent'"),
        ("train ppo --env \x1b[2JCartPole-v1", r"\x1b[2J"),
        ("train ppo", "'collector.env' is required"),
        ("train --env CartPole-v1", "No algorithm"),
        ("train --config absent.toml", "Cannot read"),
        ("resume absent", "no folder"),
        ("eval .", "no checkpoint"),
        ("describe pop", "Did you mean 'ppo'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, tmp_path, arguments, message):
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
    assert err.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


MINE = """
import gymnasium, graftrl_nets, graftrl_ppo

def make_env(limit=500):
    return gymnasium.make("CartPole-v1", max_episode_steps=limit)

def halved(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward / 2)

def faulty():
    return len(5)

class Module(graftrl_nets.ActorCritic):
    pass

class Learner(graftrl_ppo.PPOLearner):
    pass
"""


def test_the_users_own_file_needs_trust_to_be_loaded_again(command, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    parts = ["module=mine.py:Module", "learner=mine.py:Learner", "wrappers=mine.py:halved", "env_kwargs.limit=4"]
    assert command("train", "ppo", *SMALL[2:], "--env", "mine.py:make_env", *parts, "steps=32", "--out", "run")[0] == 0
    monkeypatch.chdir(tmp_path.parent)
    status, _, err = command("eval", tmp_path / "run", "--json")
    assert status == 2
    assert json.loads(command(*shlex.split(err.rpartition(": graftrl ")[2]))[1])["mean"] == 2
    assert command("resume", tmp_path / "run", "--trust", "steps=64")[0] == 0


def test_an_exception_in_the_users_code_keeps_its_traceback(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    done = cli("train", "ppo", "--env", "mine.py:faulty", cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(r'mine.py", line \d+, in faulty\n\s+return len\(5\)', done.stderr)


def test_describe_shows_the_algorithms_own_defaults(command):
    out = command("describe", "vpg")[1]
    assert "  lr = 0.0005\n      The learning rate." in out
    assert "  hidden = 64\n" in out
    assert "sequence_length" in command("describe", "rollout")[1]


@pytest.mark.parametrize("argument", ["--help", "plugins"])
def test_help_and_plugins_import_no_torch(argument):
    done = cli(argument, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert "graftrl.registry" in done.stderr
    assert not re.search(r"\| +(torch|gymnasium|numpy)\b", done.stderr)


def test_a_terminal_gets_a_bar(tmp_path):
    reader, writer = pty.openpty()
    arguments = [sys.executable, "-m", "graftrl", "train", "ppo", *SMALL, "steps=64"]
    subprocess.run(arguments, cwd=tmp_path, stderr=writer, env=os.environ | {"TERM": "xterm"}, check=True)
    assert re.search(r"━.*64/64 steps  return .* steps/s .* left", os.read(reader, 1 << 16).decode())


def start(*arguments):
    command = [sys.executable, "-m", "graftrl", *map(str, arguments)]
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=listen)


def wait_for_lines(process, run, count):
    while not (run / "metrics.jsonl").exists() or (run / "metrics.jsonl").read_text().count("\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_no_second_process_can_write_it(tmp_path, number):
    process = start("train", "ppo", *SMALL, "steps=1e9", "accelerate=off", "checkpoint_every=none", "--out", tmp_path)
    try:
        wait_for_lines(process, tmp_path, 2)
        with pytest.raises(graftrl.GraftError, match="Another process is writing"):
            graftrl.load(tmp_path).train()
        process.send_signal(number)
        err = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + number
    assert "graftrl resume" in err
    assert "Traceback" not in err
    assert graftrl.load(tmp_path).steps == 32 * (tmp_path / "metrics.jsonl").read_text().count("\n")


def test_twenty_kills_end_where_the_unbroken_run_does(tmp_path):
    """Each process is forked from one that has imported torch, so that twenty of them start quickly."""
    killed, unbroken, moments = tmp_path / "killed", tmp_path / "unbroken", random.Random(0)
    settings = [*SMALL, "steps=9600", "checkpoint_every=64", "accelerate=off", "--quiet"]
    forker = subprocess.Popen([sys.executable, "-c", FORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def launch(*arguments):
        print(json.dumps([*map(str, arguments)]), file=forker.stdin, flush=True)
        return int(forker.stdout.readline())

    def progress():
        return max((int(path.name.rpartition("step")[2]) for path in run_folder.checkpoints(killed)), default=-1)

    with forker:
        launch("train", "ppo", *settings, "--out", unbroken)
        assert forker.stdout.readline() == "0\n"
        for kill in range(20):
            before = progress()
            child = launch("resume", killed, "--quiet") if kill else launch("train", "ppo", *settings, "--out", killed)
            deadline = time.monotonic() + 120
            while kill % 4 < 3 and progress() == before:  # Every fourth is killed while it starts.
                assert time.monotonic() < deadline
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.04))
            os.kill(child, signal.SIGKILL)
            assert forker.stdout.readline() == "-9\n"
        launch("resume", killed, "--quiet")
        assert forker.stdout.readline() == "0\n"
    ours, theirs = graftrl.load(killed), graftrl.load(unbroken)
    assert_same_state(ours.state_dict(), theirs.state_dict())
    assert_same_state(ours.history, theirs.history)
    assert (killed / "metrics.jsonl").read_text().count("\n") == 300


FORKER = """
import json, os, sys
import torch._dynamo, graftrl.api, graftrl.cli, graftrl.gym.collector
for line in sys.stdin:
    if child := os.fork():
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    else:
        os.dup2(2, 1)
        sys.argv[1:] = json.loads(line)
        try:
            graftrl.cli.main()
        except SystemExit as stopped:
            os._exit(stopped.code or 0)
"""
