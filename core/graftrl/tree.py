"""Nests of dicts and tuples, which is what batches, observations and states are."""

from collections.abc import Callable, Sequence
from typing import Any

Path = tuple[Any, ...]
_NESTS = (dict, tuple)


def map(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """`function` of each leaf of `nest`, and of the leaves at the same place in `others`."""
    if isinstance(nest, dict):
        # This runs several times an env step, so leaves are not recursed into, and few nests make no list.
        mapped = {}
        for key, item in nest.items():
            rest = () if not others else (others[0][key],) if len(others) == 1 else [other[key] for other in others]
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
    first = nests[0]
    if isinstance(first, dict):
        return {key: gather(function, [nest[key] for nest in nests]) for key in first}
    if isinstance(first, tuple):
        return tuple([gather(function, [nest[i] for nest in nests]) for i in range(len(first))])
    return function(list(nests))
