import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("name", ["vpg", "custom_module_and_learner"])
def test_the_cartpole_examples_learn(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert float(re.search(r"Mean return ([\d.]+)", capsys.readouterr().out)[1]) > 200
