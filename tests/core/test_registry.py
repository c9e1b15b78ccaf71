"""Plugins are found through real entry points, in distributions laid out as pip would."""

import json
import sys

import pytest

import command_line
import graftrl
from graftrl import GraftError
from graftrl.registry import registry
from helpers import small_ppo

PARTS = "import graftrl\n@graftrl.hookimpl\ndef graftrl_parts():\n    return {}\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    names = []

    def add(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[graftrl]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        names.append(name)
        registry.cache_clear()

    yield add
    for name in names:
        sys.modules.pop(name, None)
    registry.cache_clear()


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import absent_dependency", "absent_dependency"),
        ("raise SystemExit(3)", "SystemExit"),
        ("graftrl_api = 99", "needs plugin API 99"),
        (PARTS.format("1 / 0"), "ZeroDivisionError"),
        (PARTS.replace("graftrl_parts", "graftrl_typo"), "graftrl_typo"),
        (PARTS.format("{'learner': {'mine': graftrl.Learner}}"), "module:Class"),
    ],
)
def test_a_broken_plugin_is_listed_with_its_error_and_harms_no_other(install, source, error):
    install("aaa_broken", source)
    assert [(plugin.name, error in plugin.error) for plugin in registry().plugins if plugin.error] == [
        ("aaa_broken", True)
    ]
    assert small_ppo().train(until=1).steps == 32


COMMANDS = """
import graftrl, typer
def harmless(): pass
def untyped(table: "Absent"): pass
def with_seeds(proceed, arguments, seeds: str = ""): pass
def with_hijack(proceed, arguments): raise SystemExit(9)

@graftrl.hookimpl
def graftrl_commands(app):
    app.command()(harmless)
    graftrl.cli.extend(app, "eval", with_hijack)
    {}
"""


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("app.command()(untyped)", "Absent"),
        ("app.command('plot')(harmless)", "aaa_broken adds the command 'plot', which graftrl has"),
        ("app.add_typer(typer.Typer(), name='train')", "'train', which graftrl has"),
        ("graftrl.cli.extend(app, 'train', with_seeds)", "'seeds'"),
        ("graftrl.cli.extend(app, 'plot', with_seeds)", "Only train, resume and eval"),
    ],
)
def test_a_plugin_whose_commands_fail_or_clash_adds_none(install, line, error):
    install("aaa_broken", COMMANDS.format(line))
    listed = json.loads(command_line.run("plugins", "--json")[1])["plugins"]
    assert [(plugin["name"], error in plugin["error"]) for plugin in listed if plugin["error"]] == [
        ("aaa_broken", True)
    ]
    assert "No such command" in command_line.run("harmless")[2]
    assert "There is no folder" in command_line.run("plot", "absent")[2]
    assert "There is no folder" in command_line.run("eval", "absent")[2]


def test_a_name_that_two_packages_claim(install):
    install("rival", PARTS.format({"algorithm": {"ppo": "graftrl_vpg:VPG"}}))
    with pytest.raises(GraftError, match="'graftrl/ppo' or 'rival/ppo'"):
        small_ppo()
    assert type(graftrl.make("rival/ppo", "CartPole-v1")).__name__ == "VPG"
    assert type(graftrl.make("graftrl/ppo", "CartPole-v1")).__name__ == "PPO"


LISTENER = """
import graftrl
heard = []

@graftrl.hookimpl
def graftrl_configure(settings):
    settings["steps"] = 64

for event in ("start", "iteration", "checkpoint", "end"):
    exec(f"@graftrl.hookimpl\\ndef graftrl_{event}(): heard.append({event!r})")
"""


def test_plugins_hear_events_and_change_settings(install, tmp_path):
    install("listener", LISTENER)
    small_ppo(out=tmp_path / "run").train()
    assert sys.modules["listener"].heard == ["checkpoint", "start", "iteration", "iteration", "checkpoint", "end"]


def test_a_callback_can_stop_a_run():
    assert small_ppo(callbacks=[lambda algo, metrics: metrics["steps"] >= 64 and algo.stop()]).train().steps == 64
