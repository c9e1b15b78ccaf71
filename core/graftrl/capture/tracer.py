"""Turns a Python function into a compiled program, and knows when that program is stale.

Dynamo reads the function, refuses what is not a pure function of tensors, and guards every piece of
Python state that it read. The graph that it hands over is never run by it: calling Dynamo's version only
checks the guards and tells which graph applies, and to which tensors. That graph and the tail are then
traced into one graph of ATen operations, which is compiled.
"""

import collections
import functools
import random
import re
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from graftrl import tree
from graftrl.batch import Rows
from graftrl.capture import compiler
from graftrl.capture.accelerator import Tail, Uncapturable
from graftrl.capture.decompositions import DECOMPOSITIONS
from graftrl.capture.sharing import Sharing, WrittenInPlace

MAX_LAYOUTS = 12
"""How many different shapes of input a function is compiled for."""
MAX_VERSIONS = 2
"""How many programs one shape may need. A change of phase is allowed, but not state that keeps changing."""

_DYNAMO = {
    "side_effect_replay_policy": "error",
    "trace_numpy": False,  # It would swap NumPy's arithmetic and randomness for torch's.
    "specialize_float": True,
    "allow_rnn": True,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_nnmodule_hook_guards": False,
    "recompile_limit": 64,
}


def _entry(function: Callable[[Any], Any], argument: Any) -> Any:
    return function(argument)


class _Graph:
    """A graph from Dynamo, and the empty tensors that stand for its outputs."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        examples = [node.meta["example_value"] for node in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        self.outputs = tuple(torch.empty(0, dtype=example.dtype) for example in examples)
        self.vetted = False


class Tracer:
    def __init__(self, name: str, function: Callable[[Any], Any], tail: Tail | None) -> None:
        self._name, self._function, self._tail = name, function, tail
        self._seen: list[tuple[_Graph, tuple[Tensor, ...]]] = []
        self._programs: dict[Any, tuple[compiler.Program, Any]] = {}
        self._versions: collections.Counter[str] = collections.Counter()
        # Dynamo keeps its cache and its limits on the code object, so each tracer has its own.
        entry = types.FunctionType(_entry.__code__.replace(), {"__name__": __name__, "__builtins__": __builtins__})
        self._guarded = torch.compile(entry, backend=self._backend, fullgraph=True, dynamic=False)

    def bind(self, argument: Any) -> Callable[[], Any]:
        """A callable that runs the function, as Python's state now defines it, on `argument`'s tensors."""
        graph, inputs, result = self._probe(argument)
        state = () if self._tail is None else self._tail.tensors()
        passed_through = [leaf for leaf in tree.leaves(result) if not any(leaf is out for out in graph.outputs)]
        needed = [*inputs, *passed_through, *tree.leaves(state)]
        if not all(isinstance(tensor, Tensor) for tensor in needed):
            raise Uncapturable("it returns or keeps something that is not a tensor")
        # A program takes each tensor once, and checks nothing: the key holds all that it assumes.
        tensors = list({id(tensor): tensor for tensor in needed}.values())
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        constants = "" if self._tail is None else self._tail.constants()
        layouts = tuple(compiler.layout(tensor) for tensor in tensors[len(inputs) :])
        key = graph, constants, layouts, tuple(places[id(tensor)] for tensor in needed)
        if key not in self._programs:
            self._count_version(argument)
            self._programs[key] = self._build(graph, inputs, result, state, tensors)
        program, template = self._programs[key]
        detached = [tensor.detach() for tensor in tensors]
        if template == ():
            return functools.partial(program, detached)
        return lambda: tree.map(program(detached).__getitem__, template)

    def _backend(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        graph = _Graph(module)

        def note(*inputs: Tensor) -> tuple[Tensor, ...]:
            self._seen.append((graph, inputs))
            return graph.outputs

        return note

    def _probe(self, argument: Any) -> tuple[_Graph, tuple[Tensor, ...], Any]:
        self._seen.clear()
        python_stream = random.getstate()
        try:
            with torch._dynamo.config.patch(_DYNAMO), warnings.catch_warnings(action="ignore"):
                result = self._guarded(self._function, argument)
                graph, inputs = self._seen[0]
                if not graph.vetted:
                    # Dynamo passes a value from `random` in as a new tensor, which a replay would freeze.
                    self._guarded(self._function, argument)
                    if list(map(id, inputs)) != list(map(id, self._seen[1][1])):
                        raise Uncapturable("it uses a Python value that is new at each call, as from `random`")
                    graph.vetted = True
        except Exception as error:
            random.setstate(python_stream)
            raise Uncapturable(_reason(error)) from error
        return graph, inputs, result

    def _count_version(self, argument: Any) -> None:
        nest = tree.map(lambda leaf: vars(leaf) if isinstance(leaf, Rows) else leaf, argument)
        layout = repr(tree.map(lambda leaf: compiler.layout(leaf) if isinstance(leaf, Tensor) else None, nest))
        self._versions[layout] += 1
        if self._versions[layout] > MAX_VERSIONS:
            raise Uncapturable("it depends on Python state that keeps changing; hold that in a tensor or a schedule")
        if len(self._versions) > MAX_LAYOUTS:
            raise Uncapturable(f"its batches have come in more than {MAX_LAYOUTS} shapes")

    def _build(
        self, graph: _Graph, inputs: tuple[Tensor, ...], result: Any, state: Any, tensors: list[Tensor]
    ) -> tuple[compiler.Program, Any]:
        template = None

        def whole(forward: Callable[..., Any], *stand_ins: Tensor) -> list[Tensor]:
            nonlocal template
            swap = {id(real): stand_in for real, stand_in in zip(tensors, stand_ins, strict=True)}
            outputs = forward(*[swap[id(tensor)] for tensor in inputs])
            swap |= {id(empty): output for empty, output in zip(graph.outputs, outputs, strict=True)}
            outcome, stand_in_state = tree.map(lambda tensor: swap[id(tensor)], (result, state))
            if self._tail is not None:
                outcome = self._tail.trace(outcome, stand_in_state)
            flat = tree.leaves(outcome)
            template = tree.fill(outcome, range(len(flat)))
            return [tensor.detach() for tensor in flat]

        def trace(forward: Callable[..., Any]) -> fx.GraphModule:
            examples = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
            return make_fx(lambda *given: whole(forward, *given), DECOMPOSITIONS, "fake")(*examples)

        with compiler.quietly(), torch.backends.mkldnn.flags(enabled=False):  # Its LSTM cannot be traced.
            try:
                traced = trace(Sharing(graph.module).run)
            except WrittenInPlace:
                traced = trace(graph.module)
        traced.graph.eliminate_dead_code()
        traced.recompile()
        return compiler.program(self._name, traced, [tensor.detach() for tensor in tensors]), template


def _reason(error: Exception) -> str:
    """Dynamo's page of explanation, as a line."""
    text = str(error).strip() or type(error).__name__
    if changed := re.search(r"side effects happened.*double check: (.*)", text):
        names = re.findall(r"(\w+)\W*[\"'](?:,|\])", changed[1])
        return f"it changes Python state ({', '.join(names)})"
    raised = re.search(r"raised exception \w+\(\W*(.*?)\W*\)\s*$", text, re.MULTILINE)
    places = re.findall(r'File "([^"]+)", line (\d+)', text.partition("from user code:")[2])
    return (raised[1] if raised else text.splitlines()[0]) + (f" ({':'.join(places[-1])})" if places else "")
