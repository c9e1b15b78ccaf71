"""Runs the code blocks of a page of the manual, in order, in the working directory."""

import contextlib
import math
import re
import runpy
import shlex
import subprocess
import tomllib
from pathlib import Path

import command_line
import graftrl
from graftrl.registry import registry

ROOT = Path(__file__).parent.parent
LANGUAGES = ("python", "sh", "toml", "text")
"""`text` is what cannot be run: output, an equation or a synopsis."""


def blocks(page):
    """Each block's language and text."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


class Hurry:
    """A plugin that keeps every run eager, and ends a long one after a few short iterations."""

    def __init__(self, longest):
        self.longest = longest

    @graftrl.hookimpl(trylast=True)
    def graftrl_configure(self, settings):
        settings["accelerate"] = "off"
        if "algorithm" in settings and float(settings.get("steps", math.inf)) > self.longest:
            _, defaults = graftrl.settings.outline("algorithm", settings["algorithm"])
            if defaults.get("collector", {}).get("rollout_steps") and "data" not in settings:
                settings.setdefault("rollout_steps", 8)

    @graftrl.hookimpl
    def graftrl_iteration(self, algorithm, metrics):
        can_be_plotted = metrics.get("episode_return", 0) is not None
        if algorithm.config.steps > self.longest and (can_be_plotted or algorithm.version >= 5):
            algorithm.stop()


@contextlib.contextmanager
def hurried(longest=10_000):
    manager = registry().manager
    name = manager.register(Hurry(longest))
    try:
        yield
    finally:
        manager.unregister(name=name)


def run(page, languages=LANGUAGES):
    """The Python blocks make one script, which runs after the commands. `# FILE` above TOML saves it as that."""
    script = []
    with hurried():
        for language, text in blocks(page):
            assert language in LANGUAGES, f"Open this block with one of {LANGUAGES}:\n{text}"
            if language not in languages:
                continue
            if language == "python":
                script.append(text)
            elif language == "toml":
                tomllib.loads(text)
                if named := re.match(r"# (\S+\.toml)\n", text):
                    Path(named[1]).write_text(text)
            elif language == "sh":
                for words in commands(text):
                    _run_command(*words)
        Path("page.py").write_text("\n".join(script))
        runpy.run_path("page.py", run_name="__main__")


def _run_command(program, *arguments):
    """Only graftrl's own are run. Other tests install packages and run examples, so here those need only exist."""
    if program == "graftrl":
        status, _, errors = command_line.run(*arguments)
        assert status == 0, f"graftrl {shlex.join(arguments)}\n{errors}"
    elif program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
    elif program == "python":
        assert (ROOT / arguments[0]).is_file()
    elif program == "pip":
        for folder, extras in re.findall(r"(?<!\S)(\.[^\s[]*)(?:\[(\S+)])?", " ".join(arguments)):
            folder = Path(folder) if Path(folder, "pyproject.toml").exists() else ROOT / folder
            project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
            assert set(filter(None, extras.split(","))) <= set(project.get("optional-dependencies", ()))
    else:
        assert program == "pytest", f"No test runs {program!r}."
        assert list(Path(arguments[0]).rglob("test_*.py"))
