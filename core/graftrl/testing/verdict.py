"""Runs checks, and gathers what they find into one failure."""

import traceback
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

from graftrl import hardware, tree
from graftrl.errors import GraftError, suggest

__tracebackhide__ = True  # pytest then shows the faults beside the author's own call.

NAMES = ("shapes", "inputs", "rows", "masks", "weights", "truncation", "seeding", "saving", "capture")

Check = tuple[str, str, Callable[[], None]]
"""A name from `NAMES`, what is being checked, and a function that raises if that is wrong."""


class CheckFailed(AssertionError):
    """Has a line for each fault. `faults` holds the same lines by the name of the check or probe."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__("\n".join(f"[{name}] {fault}" for name, fault in faults.items()))
        self.faults = faults


class Fault(Exception):
    """What a check has found, and how to mend it."""


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Fault(otherwise)


def judge(checks: Iterable[Check], skip: Collection[str]) -> list[str]:
    """Run the checks, keeping the first fault under each name. Returns the names of those that ran."""
    skip = chosen(skip, NAMES, "check")
    ran: set[str] = set()
    faults: dict[str, str] = {}
    cause = None
    with hardware.threads(1), torch.random.fork_rng(devices=[]):
        for name, subject, check in checks:
            # Compiling is slow, and shows nothing new about code that is already wrong.
            if name in skip or name in faults or (name == "capture" and faults):
                continue
            ran.add(name)
            try:
                check()
            except Exception as error:
                found = str(error)
                if not isinstance(error, Fault | GraftError):
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    found, cause = f"{error!r} at {place.filename}:{place.lineno}", cause or error
                if not any(fault.endswith(found) for fault in faults.values()):  # One crash stops many checks.
                    faults[name] = f"{subject}: {found}"
    if faults:
        raise CheckFailed(faults) from cause
    return [name for name in NAMES if name in ran]


def chosen(names: Collection[str], known: Collection[str], kind: str) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in known:
            raise GraftError(f"Unknown {kind} {name!r}. {suggest(name, known)}")
    return listed


def difference(first: Any, second: Any, tolerance: float = 0) -> str | None:
    """The path to the first place where two nests differ, by more than `tolerance` of that leaf's size."""
    mine, theirs = dict(tree.items(_nested(first))), dict(tree.items(_nested(second)))
    for path in mine | theirs:
        if path not in mine or path not in theirs or not _alike(mine[path], theirs[path], tolerance):
            return "/".join(map(str, path)) or "the value"
    return None


def _nested(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _nested(item) for key, item in value.items()}
    return tuple(map(_nested, value)) if isinstance(value, list | tuple) else value


def _alike(first: Any, second: Any, tolerance: float) -> bool:
    first, second = (_array(value) for value in (first, second))
    if first.shape != second.shape or first.dtype.kind != "f" or second.dtype.kind != "f":
        return np.array_equal(first, second)
    margin = tolerance * (np.abs(first).max(initial=0, where=np.isfinite(first)) + 1e-2)
    return np.allclose(first, second, rtol=0, atol=margin, equal_nan=True)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)
