"""Nests of dicts and tuples, which is what batches, observations and states are."""

from collections.abc import Callable, Sequence
from typing import Any

Path = tuple[Any, ...]
_NESTS = (dict, tuple)


def map(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """`function` of each leaf of `nest`, and of the leaves at the same place in `others`."""
    if isinstance(nest, dict):
        mapped = {}
        for key, item in nest.items():  # This runs several times an env step, so leaves are not recursed into.
            rest = [other[key] for other in others] if others else ()
            mapped[key] = map(function, item, *rest) if isinstance(item, _NESTS) else function(item, *rest)
        return mapped
    if isinstance(nest, tuple):
        return tuple([map(function, item, *[other[i] for other in others]) for i, item in enumerate(nest)])
    return function(nest, *others)


def items(nest: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """Each leaf, with the keys that lead to it."""
    if isinstance(nest, _NESTS):
        children = nest.items() if isinstance(nest, dict) else enumerate(nest)
        return [found for key, item in children for found in items(item, (*path, key))]
    return [(path, nest)]


def leaves(nest: Any) -> list[Any]:
    return [leaf for _, leaf in items(nest)]


def get(nest: Any, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def fill(shape: Any, values: Sequence[Any]) -> Any:
    """A nest like `shape` with `values` as its leaves."""
    remaining = iter(values)
    return map(lambda _: next(remaining), shape)


def gather(function: Callable[[list[Any]], Any], nests: Sequence[Any]) -> Any:
    """One nest out of many alike, such as `gather(torch.cat, batches)`."""
    return map(lambda *found: function(list(found)), *nests)
