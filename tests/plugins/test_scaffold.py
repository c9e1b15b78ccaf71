"""New plugins, installed with pip into an environment that borrows this one's libraries."""

import importlib
import json
import runpy
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest

import graftrl
import pages
from graftrl import GraftError
from graftrl_scaffold.copying import copy_of
from graftrl_scaffold.package import write_package
from helpers import assert_same_state

OFFLINE = "--no-index --no-build-isolation"


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env")
        [site] = (folder / "env").glob("lib/python*/site-packages")
        (site / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")

    def run(self, line, status=0):
        command = [self.folder / "env" / "bin" / "python", "-m", *line.split()]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, *folders):
        self.run(f"pip install {OFFLINE} " + " ".join(f"./{folder}" for folder in folders))

    def listing(self):
        listed = json.loads(self.run("graftrl plugins --json"))
        algorithms = {f"{part['package']}/{part['name']}" for part in listed["parts"] if part["kind"] == "algorithm"}
        return algorithms, {plugin["name"]: plugin["error"] for plugin in listed["plugins"] if plugin["error"]}


def test_a_new_plugin_installs_trains_passes_its_tests_and_uninstalls(tmp_path):
    """By the commands that docs/plugins.md gives."""
    [block] = [text for language, text in pages.blocks(pages.ROOT / "docs" / "plugins.md") if language == "sh"]
    new, install, train, test = map(" ".join, pages.commands(block))
    environment = Environment(tmp_path)
    environment.run(new)
    environment.run(install.replace("--editable", OFFLINE))
    assert "graftrl-mine/mine" in environment.listing()[0]
    environment.run(f"{train} --steps 20000 --seed 0 --out run")
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])["episode_return"] > 50
    assert "2 passed" in environment.run(test)
    environment.run("pip uninstall --yes graftrl-mine")
    assert "mine" not in environment.run("graftrl plugins")


def test_broken_incompatible_and_clashing_plugins(tmp_path):
    edits = {
        "broken": ("import graftrl", "import absent_library"),
        "future": ("graftrl_api = 1", "graftrl_api = 2"),
        "rival": ('"algorithm": {"rival"', '"algorithm": {"ppo"'),
    }
    for name, (old, new) in edits.items():
        plugin = write_package(name, "vpg", tmp_path / name) / f"graftrl_{name}" / "plugin.py"
        plugin.write_text(plugin.read_text().replace(old, new))
    environment = Environment(tmp_path)
    environment.install(*edits)

    algorithms, errors = environment.listing()
    assert {"graftrl/ppo", "graftrl-rival/ppo"} <= algorithms
    assert not {"graftrl-broken/broken", "graftrl-future/future"} & algorithms
    assert errors == {
        "broken": "ModuleNotFoundError: No module named 'absent_library'",
        "future": "GraftError: it needs plugin API 2, and this graftrl has 1",
    }
    train = "--env CartPole-v1 --steps 100"
    refusal = environment.run(f"graftrl train ppo {train}", status=2)
    assert ("'graftrl/ppo'" in refusal, "'graftrl-rival/ppo'" in refusal) == (True, True)
    assert "Trained for" in environment.run(f"graftrl train graftrl-rival/ppo {train}")


@pytest.fixture
def copied(tmp_path, monkeypatch):
    def copy(source):
        monkeypatch.syspath_prepend(write_package("copy", source, tmp_path))
        parts = importlib.import_module("graftrl_copy.plugin").graftrl_parts()
        return {kind: graftrl.references.resolve(named["copy"]) for kind, named in parts.items()}

    yield copy
    for name in [name for name in sys.modules if name.startswith("graftrl_copy")]:
        del sys.modules[name]


@pytest.mark.parametrize("source", ["vpg", "ppo", "reinforce", "dqn", "sac", "td3"])
def test_a_copy_is_its_own_code_and_trains_as_the_original_does(source, copied):
    parts = copied(source)
    settings = {"seed": 0, "hidden": 8, "quiet": True, "env": graftrl.testing.Noise}
    settings |= {"env_kwargs": {"actions": "continuous" if source in ("sac", "td3") else "discrete"}}
    if source in ("dqn", "sac", "td3"):
        settings |= {"learning_starts": 8, "batch_size": 8, "iteration_steps": 16, "capacity": 100}
    else:
        settings |= {"episodes": 4}
    original, copy = (graftrl.make(kind, **settings).train(until=1) for kind in (source, parts["algorithm"]))
    assert type(copy.learner) is parts["learner"]
    assert not isinstance(copy.learner, type(original.learner))
    assert copy.learner.updates > 0
    assert_same_state(copy.state_dict(), original.state_dict())


def test_a_name_with_hyphens_makes_valid_names(tmp_path):
    write_package("my-algo-2", out=tmp_path)
    module = runpy.run_path(str(tmp_path / "graftrl_my_algo_2" / "algorithm.py"))
    assert issubclass(module["MyAlgo2"], graftrl.Algorithm)
    points = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["entry-points"]
    assert points == {"graftrl": {"my-algo-2": "graftrl_my_algo_2.plugin"}}


@pytest.mark.parametrize("source", ["pipeline", "shared-encoder-vpg"])
def test_a_copy_of_several_files_imports_only_public_names_of_the_original(source, copied):
    original = graftrl.settings.find_class("algorithm", source)
    assert copied(source)["algorithm"].__module__.startswith("graftrl_copy.")
    package = original.__module__.partition(".")[0]
    assert not [name for name, text in copy_of(source, "graftrl_copy").files.items() if f"from {package}." in text]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("../up", None, "cannot name"),
        ("3d", None, "cannot name"),
        ("PPO", None, "installed plugin has the name"),
        ("nets", None, "installed plugin has the name"),
        ("mine", "pppo", "Did you mean 'ppo'"),
        ("here", None, "never overwritten"),
    ],
)
def test_mistakes_write_nothing(name, source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "README.md").write_text("Mine")
    with pytest.raises(GraftError, match=message):
        write_package(name, source)
    assert [path.name for path in tmp_path.rglob("*")] == ["here", "README.md"]
