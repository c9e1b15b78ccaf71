"""Code named by text, `file.py:name` or `module:name`, and the rule that a checkpoint imports none of it."""

import contextlib
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from graftrl.errors import GraftError, suggest

UNNAMED = "<given in Python: "
"""How saved settings begin the description of an object that no text can name."""

_FILE_MODULE = "graftrl_file_"
_allowed: ContextVar[Collection[str] | None] = ContextVar("allowed", default=None)
_resolved: dict[int, tuple[Any, str]] = {}


class UntrustedError(GraftError):
    """A checkpoint names code that the caller has neither given again nor allowed."""


@contextlib.contextmanager
def only(allowed: Collection[str] | None) -> Iterator[None]:
    """Within this block, refuse every reference but the `allowed` ones. None allows all."""
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def import_source(reference: str) -> tuple[ModuleType, str]:
    """Import what stands before the colon. Returns it, and the name after the colon."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise GraftError(f"{reference!r} does not name code. Write `file.py:name` or `module:name`.")
    if (allowed := _allowed.get()) is not None and reference not in allowed:
        raise UntrustedError(f"The checkpoint names {reference!r}, and importing that runs its code.")
    if source.endswith(".py"):
        return _import_file(Path(source).expanduser().resolve()), name
    if source.startswith("."):
        raise GraftError(f"{reference!r} names neither a .py file nor a module.")
    try:
        return importlib.import_module(source), name
    except ModuleNotFoundError as error:
        if error.name is None or not f"{source}.".startswith(f"{error.name}."):
            raise
        raise GraftError(f"No module {source!r} is installed. For a file, write `file.py:{name}`.") from None


def resolve(reference: str) -> Any:
    """The object that `file.py:name` or `module:name` names."""
    module, name = import_source(reference)
    found: Any = module
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            public = (known for known in dir(found) if not known.startswith("_"))
            raise GraftError(f"{reference!r}: nothing there is called {name!r}. {suggest(attribute, public)}")
        found = getattr(found, attribute)
    _resolved[id(found)] = found, absolute(reference)
    return found


def absolute(reference: str) -> str:
    """The same reference, valid from any working directory."""
    source, _, name = reference.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else reference


def name_of(code: Any) -> str:
    """A reference to `code`, or a description that begins with `UNNAMED` if there is none."""
    if id(code) in _resolved:
        return _resolved[id(code)][1]
    name = getattr(code, "__qualname__", type(code).__qualname__)
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    if module is not None and getattr(module, name, None) is code:
        if module.__name__ != "__main__" and not module.__name__.startswith(_FILE_MODULE):
            return f"{module.__name__}:{name}"
        if (file := getattr(module, "__file__", None) or "").endswith(".py"):
            return absolute(f"{file}:{name}")
    return f"{UNNAMED}{name}>"


def _import_file(path: Path) -> ModuleType:
    name = f"{_FILE_MODULE}{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path)):x}"
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        raise GraftError(f"There is no file {path}.")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its neighbours, as a script would.
    try:
        with only(None):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)  # Workers cannot import it by this name.
    return module
