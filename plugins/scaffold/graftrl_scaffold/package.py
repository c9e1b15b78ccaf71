"""Lays out a new plugin's package."""

import contextlib
import importlib.util
import re
import string
import textwrap
from pathlib import Path

import graftrl
from graftrl import GraftError
from graftrl_scaffold.copying import Sources, copy_of

TEMPLATES = Path(__file__).parent / "templates"
LONGEST_NAME = 40


def write_package(name: str, source: str | None = None, out: Path | None = None) -> Path:
    """Write the plugin `name` into a new folder, and return that. `source` is an algorithm to start from."""
    name = name.lower()
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > LONGEST_NAME:
        raise GraftError(
            f"{name!r} cannot name a plugin. Use up to {LONGEST_NAME} letters, digits and single hyphens, "
            "beginning with a letter."
        )
    folder, package = (out or Path(name)).expanduser(), "graftrl_" + name.replace("-", "_")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise GraftError(f"{folder} already exists, and is never overwritten. Choose another name, or --out DIR.")
    _check_free(name, package)

    words = {"name": name, "package": package, "title": name.title().replace("-", "").replace("_", "")}
    words["title"] += "Algorithm" * (words["title"] in ("None", "True", "False"))
    sources = _starter(words) if source is None else copy_of(source, package)
    lack = None if source is None else _lacking(source)
    words |= {
        "api": str(graftrl.API_VERSION),
        "parts": "\n".join(f'        "{kind}": {{"{name}": "{target}"}},' for kind, target in sources.parts.items()),
        "needs": " and ".join(["graftrl", *sources.dependencies]),
        "main": f"{package}/{sources.parts['algorithm'].partition(':')[0].partition('.')[2].replace('.', '/')}.py",
        "lack": "\n".join(f"    {line + ' '!r}" for line in textwrap.wrap(lack or "", 100)),
    }
    files = {
        "pyproject.toml": _filled("pyproject.toml", words),
        "README.md": _filled("README.md", words),
        ".gitignore": "__pycache__/\n.venv/\ndist/\nruns/\n",
        f"{package}/__init__.py": _filled("__init__.py", words),
        f"{package}/plugin.py": _filled("plugin.py", words),
        f"tests/test_{package}.py": _filled("tests.py" if lack is None else "tests_with_settings.py", words),
    } | {f"{package}/{file}": text for file, text in sources.files.items()}
    try:
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, "utf-8")
    except OSError as error:
        raise GraftError(f"Cannot write {folder}: {error.strerror}.") from None
    return folder


def _check_free(name: str, package: str) -> None:
    taken = importlib.util.find_spec(package) is not None
    for kind in ("algorithm", "module", "learner"):
        with contextlib.suppress(GraftError):
            taken = bool(graftrl.settings.find_class(kind, name))
    if taken:
        raise GraftError(f"An installed plugin has the name {name!r}. Choose another, such as 'my-{name}'.")


def _starter(words: dict[str, str]) -> Sources:
    classes = {"algorithm": "", "module": "Module", "learner": "Learner"}
    parts = {kind: f"{words['package']}.algorithm:{words['title']}{suffix}" for kind, suffix in classes.items()}
    return Sources({"algorithm.py": _filled("algorithm.py", words)}, parts, [])


def _lacking(source: str) -> str | None:
    """Why the algorithm cannot run on the checks' own envs, if it cannot."""
    refusal = None
    for actions in ("discrete", "continuous"):
        try:
            graftrl.make(source, graftrl.testing.Noise, env_kwargs={"actions": actions}, quiet=True).close()
        except GraftError as error:
            refusal = refusal or str(error)
        else:
            return None
    return refusal


def _filled(template: str, words: dict[str, str]) -> str:
    return string.Template((TEMPLATES / f"{template}.in").read_text("utf-8")).substitute(words)
