"""Computes once what a graph computes twice, as when a subclass's loss calls the module again.

This happens before differentiation, so the backward pass is shared too.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode


class WrittenInPlace(Exception):
    """A shared result was later written to, which its other user must not see."""


class Sharing(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)  # Keys hold ids, which must not be reused.
        self.extra_traceback = False
        self._known: dict[Any, tuple[Tensor, Any]] = {}
        self._shared: list[tuple[Tensor, Any]] = []

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "output" and any(_mark(result) != mark for result, mark in self._shared):
            raise WrittenInPlace
        if n.op not in ("call_function", "call_method"):
            return super().run_node(n)
        key = self._key(n)
        if key in self._known and _mark(self._known[key][0]) == self._known[key][1]:
            self._shared.append(self._known[key])
            return self._known[key][0]
        with _Watch() as watch:
            result = super().run_node(n)
        if isinstance(result, Tensor) and watch.repeatable and key == self._key(n):
            self._known[key] = result, _mark(result)
        return result

    def _key(self, node: fx.Node) -> Any:
        arguments = fx.node.map_aggregate(self.fetch_args_kwargs_from_env(node), _mark)
        return node.target, repr(arguments), torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()


def _mark(value: Any) -> Any:
    return (id(value), value._version, value.requires_grad) if isinstance(value, Tensor) else value


class _Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.repeatable = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # BatchNorm moves its running statistics without saying so. Others' operators may do anything.
        stock = getattr(func, "namespace", "") in ("aten", "prim", "prims")
        if not stock or torch.Tag.nondeterministic_seeded in func.tags or "batch_norm" in func.name():
            self.repeatable = False
        return func(*args, **(kwargs or {}))
