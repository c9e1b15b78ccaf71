"""Keeps parts of a module as they are: their parameters, and their running statistics too."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

import graftrl


@contextlib.contextmanager
def frozen(module: nn.Module, patterns: Sequence[str]) -> Iterator[None]:
    """Each pattern names layers or parameters as `named_modules` and `named_parameters` do, and may hold `*`."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    layers = {name: layer for name, layer in module.named_modules(remove_duplicate=False) if name and _has_state(layer)}
    with contextlib.ExitStack() as stack:
        for pattern in patterns:
            names = [name for name in [*parameters, *layers] if fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*")]
            if not names:
                hint = graftrl.suggest(pattern, [*layers, *(name for name in parameters if "." not in name)])
                raise graftrl.GraftError(f"The module has no {pattern!r} with weights or statistics to freeze. {hint}")
            for parameter in (parameters[name] for name in names if name in parameters):
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            chosen = [layers[name] for name in names if name in layers]
            stack.enter_context(statistics_held(chosen))
            for layer in chosen:
                if getattr(layer, "track_running_stats", False) and "train" not in vars(layer):
                    # In train mode, which each update asks for, BatchNorm would move.
                    vars(layer.eval())["train"] = lambda mode=True, layer=layer: layer
                    stack.callback(vars(layer).pop, "train")
        yield


@contextlib.contextmanager
def statistics_held(layers: Iterable[nn.Module]) -> Iterator[None]:
    """The normalisers among `layers` learn nothing in this block."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, graftrl.Normalizer):
                stack.callback(setattr, layer, "frozen", layer.frozen)
                layer.frozen = True
        yield


def _has_state(layer: nn.Module) -> bool:
    return bool(layer.state_dict())
