"""The Ray that a run starts for itself, seen from outside a real process."""

import ipaddress
import os
import signal
import subprocess
import sys

import psutil

import graftrl

SCRIPT = """
import os, signal, sys
import gymnasium, torch, graftrl
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def step(self, action):
        assert os.environ["HOME"] == HOME
        return super().step(action)

class Policy(graftrl.RLModule):
    class Config(graftrl.RLModule.Config):
        width: int = 4

    def setup(self):
        self.net = torch.nn.Linear(self.config.width, self.dist_size)

    def forward(self, batch):
        return {"dist": self.distribution(self.net(self.flat_obs(batch)), batch)}

def pause(word):
    print(word, flush=True)
    sys.stdin.readline()

def surroundings():
    return dict(os.environ, group=os.getpgrp(), handler=signal.getsignal(signal.SIGTERM))

HOME = os.environ["HOME"]
signal.signal(signal.SIGINT, signal.default_int_handler)
gymnasium.register("Pole-v0", "__main__:Pole", max_episode_steps=50)
run = graftrl.make("vpg", "Pole-v0", module=Policy, workers=1, steps=500, accelerate="off", out="run")
run.save()
assert graftrl.load_policy("run", module=Policy).act([0, 0, 0, 0]) in (0, 1)
assert graftrl.evaluate("run", module=Policy).returns == run.evaluate().returns
assert "ray" not in sys.modules
before = surroundings()
run.train(until=1)
pause("running")
run.train()
assert surroundings() == before, surroundings().items() ^ before.items()
pause("ended")
run.set_budget(10**9)
run.callbacks.append(lambda run, metrics: print("again", flush=True))
run.train()
"""


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=15)
    return [process.name() for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_a_scripts_classes_run_on_loopback_and_nothing_outlives_the_end_or_ctrl_c(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    home = tmp_path / "home"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTHONBREAK"))}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    # As at a terminal, Ctrl-C goes to a shell's whole process group.
    command = ["sh", "-c", 'trap : INT; "$0" script.py; exit $?', sys.executable]
    script = psutil.Popen(command, env=environment | {"HOME": str(home)}, start_new_session=True, **options)
    try:
        assert script.stdout.readline() == "running\n"
        [python] = script.children()
        started = python.children(recursive=True)
        sockets = [found for process in [python, *started] for found in process.net_connections()]
        hosts = {address.ip for found in sockets for address in (found.laddr, found.raddr) if address}
        assert sum(found.status == psutil.CONN_LISTEN for found in sockets) > 3
        assert [host for host in hosts if not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback] == []
        [reporter] = [process for process in started if any("dashboard.py" in word for word in process.cmdline())]
        assert "--disable-frontend" in reporter.cmdline()
        assert reporter.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        assert (tmp_path / reporter.environ()["HOME"] / "ray_bootstrap_config.yaml").exists()

        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "ended\n"
        assert survivors(started) == []

        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "again\n"
        started = python.children(recursive=True)
        assert any("Host" in process.name() for process in started)
        os.killpg(script.pid, signal.SIGINT)
        script.communicate(timeout=60)
        assert script.returncode == 128 + signal.SIGINT
        assert survivors(started) == []
    finally:
        if script.poll() is None:
            os.killpg(script.pid, signal.SIGKILL)
    assert list(home.glob(".ray")) == []
    saved = graftrl.open_checkpoint(tmp_path / "run")
    assert saved["run"]["steps"] > 500
    assert len(saved["collector"]["workers"]) == 1
