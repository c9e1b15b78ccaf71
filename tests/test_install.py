"""The distribution, installed outside the checkout, as a user would have it."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_trains(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
        [requirement] = tmp_path.glob("*.whl")
    else:
        clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            run("git", *step, cwd=clone)
        requirement = f"git+{clone.as_uri()}"

    # The new environment borrows this one's libraries, but not its editable link to the checkout.
    venv.create(tmp_path / "env")
    [site] = (tmp_path / "env").glob("lib/python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env" / "bin" / "python"
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, requirement, cwd=tmp_path)

    assert run(python, "-c", "import graftrl; print(graftrl.__file__)", cwd=tmp_path).startswith(str(site))
    training = ["train", "ppo", "--env", "CartPole-v1", "--steps", "64", "rollout_steps=8"]
    assert "Trained for 64 steps" in run(python.with_name("graftrl"), *training, cwd=tmp_path)
