import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
OWN_STORAGE = ROOT / "examples" / "own_storage.py"


def printed_by(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    return capsys.readouterr().out


def mean_return(text):
    return float(re.search(r"Mean return ([-\d.]+)", text)[1])


def test_dagger_swings_the_acrobot_up(capsys):
    assert mean_return(printed_by(ROOT / "examples" / "dagger.py", capsys)) > -150


def test_the_own_storage_example_learns_both_tasks(capsys):
    text = printed_by(OWN_STORAGE, capsys)
    assert mean_return(text) > 150
    assert int(re.search(r"right: (\d+)%", text)[1]) > 20  # Chance is about an eighth.


def test_the_tutorial_shows_the_whole_example():
    lines = OWN_STORAGE.read_text().splitlines()
    assert len(lines) < 60
    tutorial = (ROOT / "docs" / "tutorial.md").read_text().splitlines()
    assert [line for line in lines[1:] if line not in tutorial] == []


def test_a_clone_reaches_the_goal_and_ppo_keeps_it_there():
    pytest.importorskip("graftrl_offline")
    example = runpy.run_path(str(ROOT / "examples" / "clone_then_ppo.py"))
    scores = example["clone_then_ppo"](seed=0, quiet=True, **{"stages.improve.steps": 10_000})
    assert list(scores) == ["clone", "improve"]
    assert all(evaluation.mean > -170 for evaluation in scores.values())
