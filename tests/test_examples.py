import re
import runpy

import pytest

from pages import ROOT, hurried

EXAMPLES = ROOT / "examples"
LEARNED = ["vpg.py", "custom_module_and_learner.py"]
STARTED = ["c51.py", "crossq.py", "curiosity.py"]
"""Other tests train what these define. Here each is run as a script, cut short."""


@pytest.mark.parametrize("name", LEARNED)
def test_the_cartpole_examples_learn(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert float(re.search(r"Mean return ([\d.]+)", capsys.readouterr().out)[1]) > 200


@pytest.mark.parametrize("name", STARTED)
def test_the_long_examples_run_as_scripts(name, capsys):
    with hurried(longest=0):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "Mean return" in capsys.readouterr().out


def test_no_example_is_without_a_test():
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("*.py"))
    assert [file.name for file in EXAMPLES.glob("*.py") if not re.search(rf'["/]{file.name}', tests)] == []
