import sys
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest

import graftrl
from graftrl import GraftError
from graftrl_report import film, tuned
from helpers import Counting, assert_same_state, small_ppo

TRAIN = "train ppo --env CartPole-v1 --steps 64 num_envs=2 rollout_steps=16 epochs=1 --quiet"


def test_seeds_then_plot_and_export(command):
    assert command(f"{TRAIN} --seeds 0,7 --out both --tensorboard")[0] == 0
    assert command(f"{TRAIN} --seed 7 --out alone")[0] == 0
    assert_same_state(*(graftrl.open_checkpoint(Path(run))["module"] for run in ("both/seed-7", "alone")))
    assert graftrl.open_checkpoint(Path("both/seed-0"))["settings"]["seed"] == 0
    assert len(list(Path("both").glob("*/tensorboard/events*"))) == 2

    assert command("plot both") == (0, "Wrote curves.png\n")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert " ".join(command("export alone")[1].split()) == (
        "Wrote policy.onnx input obs float [rows, 4] output action int64 [rows]"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seeds 0,x", "whole numbers"),
        ("--seeds 1,01", "twice"),
        ("--seeds 0,1 seed=3", "not both"),
        ("--seeds 0,5", "seed-5 already exists"),
        ("--preset ppo-cartpol", "Did you mean 'ppo-cartpole'"),
        ("--stop-after 0", "above 0"),
    ],
)
def test_mistakes_are_refused_before_any_training(command, options, message):
    Path("out/seed-5").mkdir(parents=True)
    status, printed = command(f"{TRAIN} --out out {options}")
    assert (status, message in printed) == (2, True)
    assert list(Path("out").rglob("*")) == [Path("out/seed-5")]


def test_a_stopped_run_resumes(command):
    assert "Trained for 32 steps" in command(f"{TRAIN} --out run --stop-after 1e-9")[1]
    assert "Trained for 1,024 steps" not in (printed := command("resume run --steps 1024 --stop-at 5 --quiet")[1])
    assert "Trained for" in printed


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in command("plot .")[1]


@pytest.mark.parametrize("name", tuned.names())
def test_every_preset_makes_a_run(name, command):
    with graftrl.make(preset=name) as algorithm:
        assert name.startswith(type(algorithm).__name__.lower())
    assert name in command("presets")[1]


def test_what_is_given_wins_over_a_preset(command):
    assert command("train --preset ppo-cartpole --steps 8 learner.lr=0.5 epochs=1 --out run --quiet")[0] == 0
    saved = graftrl.open_checkpoint(Path("run"))["settings"]
    assert [saved[name] for name in ("learner.lr", "buffer.epochs", "steps", "gamma")] == [0.5, 1, 8, 0.98]


class Brightening(Counting):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        super().__init__(length=4)
        self.render_mode = render_mode

    def render(self):
        return np.full((31, 45, 3), 50 * self.count[0], np.uint8)


def frames(file):
    reader = imageio_ffmpeg.read_frames(file, output_params=["-fps_mode", "passthrough"])
    width, height = next(reader)["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_a_film_has_each_frame_of_one_episode(suffix, tmp_path):
    small_ppo(Brightening).save(tmp_path / "run")
    assert film(tmp_path / "run", tmp_path / f"a.{suffix}", episodes=20, env=Brightening).returns == [4] * 20
    assert [frame[10, 10, 0] for frame in frames(tmp_path / f"a.{suffix}")] == pytest.approx(
        [0, 50, 100, 150, 200], abs=4
    )


def test_filming_changes_no_score_and_trusts_no_more(command):
    small_ppo(wrappers=[gymnasium.wrappers.TimeAwareObservation]).save("run")
    status, printed = command("eval run --video a.mp4")
    assert (status, "--trust" in printed, Path("a.mp4").exists()) == (2, True, False)
    scores = command("eval run --json --trust --episodes 1")[1]
    assert command("eval run --json --trust --episodes 1 --video a.mp4")[1].startswith(scores)
    assert f'"lengths": [{len(frames("a.mp4")) - 1}]' in scores


def test_an_env_that_cannot_be_drawn(tmp_path):
    small_ppo(Counting).save(tmp_path / "run")
    with pytest.raises(GraftError, match="render_mode"):
        film(tmp_path / "run", tmp_path / "a.mp4", env=Counting)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_run_that_fails_at_once_leaves_no_logs_in_the_way(command):
    assert command(f"{TRAIN} --out run --tensorboard info_columns=absent")[0] == 2
    assert command(f"{TRAIN} --out run --tensorboard")[0] == 0
