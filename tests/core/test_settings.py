import pytest
from hypothesis import given
from hypothesis import strategies as st

import graftrl
from graftrl import GraftError, Schedule, config_file
from graftrl.settings import resolve
from graftrl_ppo import PPOLearner
from helpers import Counting, small_ppo


def resolved(**settings):
    return resolve({"algorithm": "ppo", "env": "CartPole-v1", "seed": 0} | settings)


@pytest.mark.parametrize("written", [{"lr": 0.5}, {"learner.lr": "0.5"}, {"learner": {"lr": 0.5}}, {"LR": 0.5}])
def test_a_setting_has_a_bare_and_a_full_name(written):
    assert resolved(**written).dump()["learner.lr"] == 0.5


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"epoch": 3}, "Unknown setting 'epoch'. Did you mean 'epochs'"),
        ({"buffer.lr": 3}, "Unknown setting 'buffer.lr'"),
        ({"gamma": 1.5}, "gamma=1.5"),
        ({"lr": -1}, "learner.lr=-1: must be at least 0"),
        ({"lr": "1..-1"}, "must be at least 0"),
        ({"lr": "fast"}, "a schedule such as"),
        ({"lr": float("nan")}, "finite"),
        ({"steps": 0}, "steps=0"),
        ({"steps": 1.5}, "steps=1.5"),
        ({"epochs": True}, "whole number"),
        ({"hidden": "64,x"}, "module.hidden"),
        ({"episodes": 3, "rollout_steps": 5}, "'collector.rollout_steps' would have no effect"),
        ({"memory_size": 8}, "would have no effect"),
        ({"algorithm": "pop"}, "Unknown algorithm 'pop'. Did you mean 'ppo'"),
        ({"module": dict}, "must be a subclass of graftrl.RLModule"),
        ({"module": "nowhere.py:Policy"}, "There is no file"),
        ({"learner": "graftrl_ppo:PPOLerner"}, "Did you mean 'PPOLearner'"),
        ({"env": Counting()}, "give a function"),
        ({"info_columns": "reward"}, "its own use"),
    ],
)
def test_a_mistake_is_named(written, message):
    with pytest.raises(GraftError, match=message):
        resolved(**written)


def test_a_name_that_two_parts_have_must_be_written_in_full():
    class Deep(PPOLearner):
        class Config(PPOLearner.Config):
            hidden: int = 1

    with pytest.raises(GraftError, match=r"'module\.hidden' or 'learner\.hidden'"):
        resolved(learner=Deep, hidden=3)
    assert resolved(**{"learner": Deep, "learner.hidden": 3}).configs["module"].hidden == (64, 64)


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (0.5, [0.5] * 4),
        ("1..0", [1, 0.95, 0.5, 0]),
        ("1..0.2@0.1", [1, 0.6, 0.2, 0.2]),
        ("0..1@100..0", [0, 0.5, 5 / 9, 0]),
    ],
)
def test_schedules(written, values):
    schedule = Schedule.parse(written)
    assert [schedule.at(step, 1000) for step in (0, 50, 500, 2000)] == pytest.approx(values)
    assert Schedule.parse(schedule.written()) == schedule


def test_schedules_move_with_the_run_and_are_logged():
    history = small_ppo(steps=128, lr="0.4..0").train().history
    assert [line["lr"] for line in history] == pytest.approx([0.4, 0.3, 0.2, 0.1])


@given(st.recursive(st.none() | st.integers(0, 9) | st.text('ab"\n'), lambda inner: st.lists(inner, max_size=3)))
def test_saved_settings_read_back_the_same(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("config") / "config.toml"
    dumped = resolved(env_kwargs={"a.b": value}, lr="1..0@0.5", episodes=2, max_grad_norm=None).dump()
    path.write_text(config_file.dumps(dumped))
    assert resolve(config_file.read(path)).dump() == dumped


def test_env_kwargs_keep_their_types(tmp_path):
    dumped = resolved(**{"env_kwargs.data": tmp_path, "env_kwargs.limit": "none"}).dump()
    assert resolve({}, dumped).configs["collector"].env_kwargs == {"data": tmp_path, "limit": None}
    assert config_file.parse_value("2024-01-01") == "2024-01-01"


CLEAN = 'algorithm = "ppo"\nenv = "CartPole-v1"\nseed = 1\nsteps = 1000000\n\n[learner]\nlr = 0.001\n'


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        *(CLEAN.replace("1000000", count) for count in ("1e6", "1_000_000", '"1e6"', '"1_000_000"', "1E+06")),
        CLEAN.replace("[learner]", "[Learner]").replace("seed", "SEED").replace("ppo", "PPO"),
        "# my run\n\n" + CLEAN.replace("[learner]\n", "").rstrip(),
    ],
)
def test_a_config_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "saved.toml").write_bytes(saved.encode())
    clean, other = (resolve(config_file.read(tmp_path / name)).dump() for name in ("clean.toml", "saved.toml"))
    assert other == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"steps: 5", "line 1"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"#" * 2_000_000, "too large"),
    ],
    ids=["utf-16", "yaml", "deep", "large"],
)
def test_an_unreadable_config_file_says_why(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(GraftError, match=message):
        graftrl.make(config=tmp_path / "bad.toml")


def test_arguments_win_over_the_config_file(tmp_path):
    (tmp_path / "config.toml").write_text(CLEAN)
    dumped = graftrl.make(config=tmp_path / "config.toml", lr=0.5, env="Acrobot-v1").settings.dump()
    assert (dumped["learner.lr"], dumped["collector.env"], dumped["seed"]) == (0.5, "Acrobot-v1", 1)
