"""The checks of a whole run."""

import copy
import tempfile
from typing import Any

import torch

from graftrl import api, references
from graftrl.algorithm import Algorithm
from graftrl.settings import portable
from graftrl.testing.subject import Run
from graftrl.testing.verdict import Fault, difference, require

MOST_ITERATIONS = 200
CAPTURE_TOLERANCE = 0.05
"""How far compiled weights may lie from eager ones, as a share of how far training has moved them."""


def seeding(run: Run) -> None:
    def trained(seed: int) -> Any:
        with run.make(seed=seed) as algorithm:
            return _state(_learn(algorithm))

    first = trained(0)
    differs = difference(first, trained(0))
    require(
        not differs,
        f"two runs with one seed differ in {differs}. Draw from torch in a module or learner, and from `self.rng` "
        "in a buffer; keep no state in a global or on a class.",
    )
    require(difference(first["module"], trained(1)["module"]), "two seeds give the same weights.")


def saving(run: Run) -> None:
    with tempfile.TemporaryDirectory() as folder, run.make() as unbroken:
        _learn(unbroken).save(folder)
        with api.load(folder, trust=True, quiet=True, **_unnamed(unbroken)) as resumed:
            resumed.journal.folder = None
            differs = difference(_state(_iterate(unbroken, 2)), _state(_iterate(resumed, 2)))
    require(
        not differs,
        f"a resumed run differs from an unbroken one in {differs}. Some state is not saved: keep it in an "
        "nn.Buffer rather than a plain attribute, or add it to the part's state_dict.",
    )


def capture(run: Run) -> None:
    with run.make() as eager:
        start = _weights(eager)
        _iterate(_learn(eager), 2)
    with run.make(accelerate="on") as compiled:
        _iterate(compiled, eager.version)
    gap, moved = (_weights(compiled) - _weights(eager)).norm(), (_weights(eager) - start).norm()
    require(
        gap <= CAPTURE_TOLERANCE * moved,
        f"training moved the weights by {moved:.3g}, and compiled ones lie {gap:.3g} from eager ones.",
    )


def _iterate(algorithm: Algorithm, iterations: int) -> Algorithm:
    for _ in range(iterations):
        algorithm.train(until=algorithm.steps + 1)
    return algorithm


def _learn(algorithm: Algorithm) -> Algorithm:
    """Train until the weights have moved, and for an iteration more."""
    start = _weights(algorithm)
    for _ in range(MOST_ITERATIONS):
        if not torch.equal(_weights(_iterate(algorithm, 1)), start):
            return _iterate(algorithm, 1)
    raise Fault(f"{MOST_ITERATIONS} iterations have moved no parameter of the module.")


def _weights(algorithm: Algorithm) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in algorithm.module.parameters()])


def _state(algorithm: Algorithm) -> dict[str, Any]:
    return copy.deepcopy({name: part.state_dict() for name, part in algorithm.parts().items()})


def _unnamed(algorithm: Algorithm) -> dict[str, Any]:
    """The code that a checkpoint cannot name, such as a class defined in a test, to give again."""
    given: dict[str, Any] = {}
    for kind, part in algorithm.settings.classes.items():
        prefix = "" if kind == "algorithm" else f"{kind}."
        values = {kind: part} | {prefix + name: value for name, value in algorithm.settings.configs[kind]}
        given |= {name: value for name, value in values.items() if references.UNNAMED in repr(portable(value))}
    return given
