"""The source of an installed algorithm, moved into another package."""

import ast
import importlib.util
import inspect
from importlib.metadata import entry_points
from typing import NamedTuple

import graftrl


class Sources(NamedTuple):
    files: dict[str, str]
    """The text of each file, by its path in the package."""
    parts: dict[str, str]
    """The `module:Class` to register, by kind."""
    dependencies: list[str]


def copy_of(name: str, package: str) -> Sources:
    """The files that define an algorithm and its own module and learner, and the private modules that those import.

    What the original package makes public, the copy goes on importing from it.
    """
    classes, _ = graftrl.settings.outline("algorithm", name)
    origin = classes["algorithm"].__module__.partition(".")[0]
    if origin == classes["algorithm"].__module__:
        raise graftrl.GraftError(f"{name!r} is not in a package. --from takes an algorithm of `graftrl plugins`.")
    # A part that the algorithm names by its registered name would stay the original's.
    named = classes["algorithm"].defaults.values()
    own = {
        kind: part
        for kind, part in classes.items()
        if (kind == "algorithm" or (kind in ("module", "learner") and part in named))
        and part.__module__.startswith(f"{origin}.")
    }
    public = set(getattr(importlib.import_module(origin), "__all__", ()))
    modules = list(dict.fromkeys(part.__module__ for part in own.values()))
    for module in modules:  # The list grows as it is walked.
        for node, imported in _imports(module, origin):
            if imported not in (origin, *modules) and not {alias.name for alias in node.names} <= public:
                modules.append(imported)
            elif imported == origin:
                inner = (getattr(importlib.import_module(origin), alias.name, None) for alias in node.names)
                modules += [
                    found.__name__ for found in inner if inspect.ismodule(found) and found.__name__ not in modules
                ]

    files = {f"{_inside(module).replace('.', '/')}.py": _moved(module, modules, origin, package) for module in modules}
    if "plugin.py" in files:
        raise graftrl.GraftError(f"{name!r} is defined with its plugin's hooks, so it cannot be copied apart.")
    parts = {kind: f"{package}.{_inside(part.__module__)}:{part.__qualname__}" for kind, part in own.items()}
    owners = {
        point.dist.name
        for point in entry_points(group="graftrl")
        if point.dist and point.module.partition(".")[0] == origin
    }
    return Sources(files, parts, sorted(owners - {"graftrl"}))


def _inside(module: str) -> str:
    return module.partition(".")[2]


def _source(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


def _imports(module: str, origin: str) -> list[tuple[ast.ImportFrom, str]]:
    """Each `from ... import` by which a module imports from its own package, with what it imports from."""
    parent = module.rpartition(".")[0]
    found = [
        (node, importlib.util.resolve_name("." * node.level + (node.module or ""), parent))
        for node in ast.walk(ast.parse(_source(module)))
        if isinstance(node, ast.ImportFrom)
    ]
    return [(node, imported) for node, imported in found if imported.partition(".")[0] == origin]


def _moved(module: str, modules: list[str], origin: str, package: str) -> str:
    lines = _source(module).splitlines(keepends=True)
    for node, imported in _imports(module, origin):
        if imported == origin:
            new = package if all(f"{origin}.{alias.name}" in modules for alias in node.names) else origin
        else:
            new = f"{package}.{_inside(imported)}" if imported in modules else origin
        old = "." * node.level + (node.module or "")
        lines[node.lineno - 1] = lines[node.lineno - 1].replace(f"from {old} ", f"from {new} ", 1)
    return "".join(lines)
