"""Data-parallel updates. Each learner takes the gradient of a shard, and the run's own takes the step.

So there is one optimiser, and `update`, `after_step` and the target networks run once, on the whole batch.
The other learners keep nothing between steps, and one that dies costs only the step's time.
"""

import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

import graftrl
from graftrl import Batch, GraftError, Stepper, tree
from graftrl_ray import mirror, wire
from graftrl_ray.errors import Broken, Replaced
from graftrl_ray.group import Group
from graftrl_ray.recipe import Recipe
from graftrl_ray.shares import divide

if TYPE_CHECKING:
    from graftrl_ray.crew import Crew

Results = list[dict[str, Any]]


class Shard(NamedTuple):
    """One learner's part of a step. `whole` is the batch's Σ weight if `pieces` are micro-batches."""

    pieces: Sequence[Batch]
    whole: Tensor | None


class Learners:
    """The run's side, which is rank 0."""

    def __init__(self, run: graftrl.Algorithm, hire: Callable[..., "Crew"]) -> None:
        self._run, self._hire, self._size = run, hire, run.config.learners
        self.crew: Crew | None = None
        self._group: Group | None = None
        self.exchanged: dict[str, int] = {}
        """The bytes that passed to or from each other learner in the last step."""
        if getattr(run.settings.configs["buffer"], "shards", 1) > 1:
            raise GraftError(
                "Learners cut each batch into shards themselves. In place of `shards`, multiply batch_size by it."
            )
        reason = "a captured graph cannot hold the exchanges among learners"
        if run.config.accelerate == "on":
            raise GraftError(f"accelerate=on, but the update cannot be captured: {reason}.")
        if run.config.accelerate == "auto" and graftrl.hardware.gains_from_capture(run.learner):
            graftrl.notify(f"the update runs eagerly: {reason}")
        for index, (_, stepper) in enumerate(_steppers(run.learner)):
            stepper.spread = functools.partial(self._gradients, index, stepper)

    def _gradients(self, index: int, stepper: Stepper, pieces: Sequence[Batch], whole: Tensor | None) -> Results:
        if (shards := _deal(pieces, whole, self._size)) is None:
            return [stepper.gradient(pieces[0], whole)]
        while True:
            with contextlib.suppress(Replaced):
                return self._attempt(index, stepper, shards)

    def _attempt(self, index: int, stepper: Stepper, shards: list[Shard]) -> Results:
        crew = self.crew = self.crew or self._start()
        calls: list[Any] = []
        try:
            if self._group is None:
                self._meet(crew, calls)
            assert self._group is not None
            changes, state = self._original.read()
            orders = [wire.pack((index, changes, shard)) for shard in shards[1:]]
            calls[:] = [crew.send(other, "descend", order) for other, order in enumerate(orders)]
            self._group.broadcast(state)
            results, gradient = _descend(self._group, stepper, shards[0])
        except BaseException as error:
            self._leave()
            if not isinstance(error, Broken):
                raise
            self._results(crew, calls)  # Raises what went wrong there, if it can be known.
            crew.on_death("the learners lost their connection", error)
            raise Replaced from None
        results += self._results(crew, calls)
        _set_gradients(stepper, gradient)
        self.exchanged = {"state": state.nbytes, "shard": len(orders[0]), "gradient": gradient.nbytes}
        return results

    def _results(self, crew: "Crew", calls: list[Any]) -> Results:
        results, died = [], False
        for other, call in enumerate(calls):
            try:
                if (reply := crew.receive(other, call)) is not None:
                    results += [wire.moved(result, self._run.context.device) for result in wire.unpack(reply)]
            except Replaced:
                died = True
        if died:
            self._leave()
            raise Replaced
        return results

    def _start(self) -> "Crew":
        device = self._run.context.device.type
        recipe = Recipe(self._run, ("collector", "module", "learner", "buffer"), device)
        expected = _outline(self._run.learner)
        return self._hire(self._size - 1, lambda _: functools.partial(Replica, recipe, expected), device == "cuda")

    def _meet(self, crew: "Crew", calls: list[Any]) -> None:
        crew.ask_all("close")  # This also replaces any that died, for whom the others would wait.
        name = secrets.token_hex(8)
        calls[:] = [crew.send(other, "meet", name, other + 1, self._size) for other in range(crew.size)]
        self._group = Group(name, 0, self._size, self._run.context.device)
        self._original = mirror.Original(self._run.learner)

    def _leave(self) -> None:
        if self._group is not None:
            self._group.leave()
        self._group = None

    def release(self) -> None:
        self._leave()
        crew, self.crew = self.crew, None
        if crew is not None:
            crew.close()


class Replica:
    """A learner in another process."""

    def __init__(self, recipe: Recipe, expected: list[str]) -> None:
        self._context = recipe.enter()
        with self._context.stream("weights"):
            assembly = recipe.assembly(self._context)
            learner = assembly.learner(assembly.module())
        if _outline(learner) != expected:
            raise GraftError("The run's learner is not the one that its settings make, so it cannot be copied here.")
        self._steppers, self._copy = _steppers(learner), mirror.Copy(learner)
        self._group: Group | None = None

    def meet(self, name: str, rank: int, size: int) -> None:
        with contextlib.suppress(Broken):
            self._group = Group(name, rank, size, self._context.device)

    def descend(self, order: bytes) -> bytes | None:
        """The reduced loss of each piece, or None if another learner has left."""
        if self._group is None:
            return None
        try:
            index, changes, (pieces, whole) = wire.unpack(order)
            self._copy.expect(changes)
            self._group.broadcast(self._copy.room)
            self._copy.write()
            (owner, stepper), device = self._steppers[index], self._context.device
            shard = Shard([wire.moved(piece, device) for piece in pieces], wire.moved(whole, device))
            with self._context.stream(f"learner {self._group.rank}, objective {index}, update {owner.updates}"):
                return wire.pack(_descend(self._group, stepper, shard)[0])
        except BaseException as error:
            self.close()
            if isinstance(error, Broken):
                return None
            raise

    def close(self) -> None:
        if self._group is not None:
            self._group.leave()
        self._group = None


def _steppers(learner: graftrl.Learner) -> list[tuple[graftrl.Learner, Stepper]]:
    layers = [layer for layer in learner.modules() if isinstance(layer, graftrl.Learner)]
    return [(layer, stepper) for layer in layers for stepper in layer.steppers]


def _outline(learner: graftrl.Learner) -> list[str]:
    return [f"{path} {type(layer).__name__}" for path, layer in learner.named_modules()]


def _deal(pieces: Sequence[Batch], whole: Tensor | None, size: int) -> list[Shard] | None:
    """Micro-batches are dealt as they are, and a whole batch by its rows. None if it has too few."""
    if len(pieces) > 1:
        ends = itertools.pairwise(itertools.accumulate(divide(len(pieces), size), initial=0))
        return [Shard(pieces[start:end], whole) for start, end in ends]
    shards = [_rows_of(pieces[0], rank, size) for rank in range(size)]
    weights = [column for path, column in tree.items(shards[-1]) if path[-1] == "weight"]
    return [Shard([shard], None) for shard in shards] if all(weight.numel() for weight in weights) else None


def _rows_of(batch: Any, rank: int, size: int) -> Batch:
    """Of `[B]` rows or `[T, B]` sequences, or of each policy's."""
    if not isinstance(batch, dict):
        raise GraftError("Learners can share a batch only if it is a dict of tensors with a `weight` column.")
    if not isinstance(weight := batch.get("weight"), Tensor):
        return {name: _rows_of(own, rank, size) for name, own in batch.items()}

    def part(column: Any) -> Any:
        has_rows = isinstance(column, Tensor) and column.shape[: weight.dim()] == weight.shape
        return column.tensor_split(size, weight.dim() - 1)[rank] if has_rows else column

    shard: Batch = tree.map(part, batch)
    return shard


def _descend(learners: Group, stepper: Stepper, shard: Shard) -> tuple[Results, Tensor]:
    """This learner's reduced losses. On rank 0, also the gradient of all, and how many reached each parameter."""
    trained = _trained(stepper)
    for parameter in trained:
        parameter.grad = None
    # A micro-batch's statistics are its own, with one learner too.
    graftrl.span.stack = learners.stack if shard.whole is None else None
    try:
        results = [stepper.gradient(piece, shard.whole) for piece in shard.pieces]
    finally:
        graftrl.span.stack = None
    learners.finish()
    reached = torch.tensor([p.grad is not None for p in trained], dtype=torch.float32, device=learners.device)
    gradient = torch.cat([*(p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in trained), reached])
    learners.reduce(gradient)
    return results, gradient


def _set_gradients(stepper: Stepper, gradient: Tensor) -> None:
    """A parameter that no shard reached has none, or Adam would move it."""
    trained = _trained(stepper)
    *parts, reached = gradient.split([*(parameter.numel() for parameter in trained), len(trained)])
    for parameter, part, count in zip(trained, parts, reached.tolist(), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape)) if count else None


def _trained(stepper: Stepper) -> list[Tensor]:
    return [parameter for parameter in stepper.objective.parameters if parameter.requires_grad]
