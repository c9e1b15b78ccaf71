import json
from xml.etree import ElementTree

import numpy as np
import pytest

from graftrl import GraftError
from graftrl_report import plot


def write_run(folder, points, seed=0, lr=0.1, env="CartPole-v1", algorithm="graftrl/ppo"):
    folder.mkdir(parents=True)
    config = f"algorithm = '{algorithm}'\nseed = {seed}\n[learner]\nlr = {lr}\n[collector]\nenv = '{env}'\n"
    (folder / "config.toml").write_text(config)
    lines = [json.dumps({"steps": steps, "episode_return": score}) + "\n" for steps, score in points]
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


def labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_seeds_become_a_mean_and_a_band(tmp_path):
    write_run(tmp_path / "a", [(0, None), (10, 0), (30, 20)])
    write_run(tmp_path / "b", [(10, 4), (20, 4), (30, 20), (35, 99)], seed=1)
    [axes] = plot(tmp_path).axes
    assert labels(axes) == ["ppo (2 seeds)"]
    assert axes.lines[0].get_xydata().tolist() == [[10, 2], [20, 7], [30, 20]]
    band = axes.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 20, 1]), [7 - 18**0.5, 7 + 18**0.5])


def test_settings_part_curves_and_envs_part_panels(tmp_path):
    for name, changes in {"a": {}, "b": {"lr": 0.2}, "c": {"algorithm": "mine/_$x^$"}, "d": {"env": "Other"}}.items():
        write_run(tmp_path / name, [(1, 1), (2, 2)], **changes)
    figure = plot([tmp_path, tmp_path / "a"], tmp_path / "curves.svg")
    assert {axes.get_title(): labels(axes) for axes in figure.axes} == {
        "CartPole-v1": ["ppo lr=0.1", "ppo lr=0.2", "_$x^$"],
        "Other": ["ppo"],
    }
    assert [line.get_color() for axes in figure.axes for line in axes.lines] == ["C0", "C1", "C2", "C3"]
    assert ElementTree.parse(tmp_path / "curves.svg").getroot().tag.endswith("svg")


def test_settings_of_speed_part_curves_only_against_the_clock(tmp_path):
    for mode, seconds in {"off": 9, "on": 2}.items():
        run = write_run(tmp_path / mode, [])
        (run / "config.toml").write_text(f"algorithm = 'ppo'\nseed = 0\naccelerate = '{mode}'")
        (run / "metrics.jsonl").write_text(json.dumps({"steps": 1, "seconds": seconds, "episode_return": 1}))
    assert labels(plot(tmp_path).axes[0]) == ["ppo (2 runs)"]
    assert labels(plot(tmp_path, x="seconds").axes[0]) == ["ppo accelerate=off", "ppo accelerate=on"]


def test_labels_that_would_be_alike_get_their_folders(tmp_path):
    for place in ("old", "new"):
        for seed in (0, 1):
            write_run(tmp_path / place / "run" / f"seed-{seed}", [(1, 1)], seed, algorithm=f"{place}/ppo")
    assert labels(plot(tmp_path).axes[0]) == ["ppo new/run (2 seeds)", "ppo old/run (2 seeds)"]


def test_a_run_that_is_being_written(tmp_path):
    with (write_run(tmp_path / "a", [(1, 5), (2, 6)]) / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 3, "epi')
    assert plot(tmp_path).axes[0].lines[0].get_ydata().tolist() == [5, 6]


def test_a_short_seed_is_named(tmp_path, notices):
    write_run(tmp_path / "short", [(1, 1), (2, 1)])
    write_run(tmp_path / "long", [(1, 1), (20, 1)], seed=1)
    plot(tmp_path)
    assert "ends at 2, where" in notices()[0]
    assert "short" in notices()[0]


def test_mistakes(tmp_path):
    with pytest.raises(GraftError, match="no run in"):
        plot(tmp_path)
    run = write_run(tmp_path / "a", [(1, 5)])
    with pytest.raises(GraftError, match="Did you mean 'episode_return'"):
        plot(run, metric="episode_returns")
    with pytest.raises(GraftError, match=r"must end in \.png or \.svg"):
        plot(run, run / "config.toml")
    (run / "metrics.jsonl").write_text('{"steps": 1}\n[2]\n')
    with pytest.raises(GraftError, match="Line 2 of"):
        plot(run)
