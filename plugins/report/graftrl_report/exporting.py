"""A policy as one ONNX file, from the env's observations to the env's actions."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import graftrl
from graftrl import GraftError, spaces, tree
from graftrl.spaces import MASK
from graftrl_report import extras, output

START = "episode_start"
TRIAL_ROWS = (1, 64)
"""The sizes of the batches on which the file is compared with the policy."""


class Acting(nn.Module):
    """A policy's deterministic `act`, from a flat list of tensors to a flat list."""

    def __init__(self, module: graftrl.RLModule) -> None:
        super().__init__()
        self.module = module
        self.nest = spaces.nest(module.spaces.observation)
        self.seen = [feature.path for feature in module.observations.actor]
        self.recurrent = module.initial_state() is not None
        states = _names("state", module.initial_state()) if self.recurrent else []
        self.inputs = [_name("obs", path) for path in self.seen] + [MASK] * module.spaces.masked
        self.inputs += [*states, START] if self.recurrent else []
        self.outputs = _names("action", spaces.nest(module.spaces.action)) + [f"next_{name}" for name in states]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        batch = self.arranged(given)
        if self.recurrent:
            batch["state"] = tree.map(
                lambda state, first: torch.where(given[START].view(-1, *[1] * first.dim()), first, state),
                batch["state"],
                self.module.initial_state(),
            )
        columns = self.module.act(batch, deterministic=True)
        return tuple(tree.leaves((self.module.actions.to_env(columns["action"]), columns.get("next_state", ()))))

    def arranged(self, given: dict[str, Tensor]) -> graftrl.Batch:
        """The batch that named inputs stand for. Zeros take the place of what only the critic sees."""
        first = given[self.inputs[0]]

        def leaf(path: tree.Path, space: Any) -> Tensor:
            if path in self.seen:
                return given[_name("obs", path)]
            zeros = torch.from_numpy(np.zeros(space.shape, spaces.stored_dtype(space)))
            return zeros.expand(first.shape[0], *space.shape)

        batch = {"obs": tree.fill(self.nest, [leaf(*item) for item in tree.items(self.nest)])}
        if MASK in given:
            batch[MASK] = given[MASK]
        if self.recurrent:
            initial = self.module.initial_state()
            batch["state"] = tree.fill(initial, [given[name] for name in _names("state", initial)])
        return batch

    def example(self, rows: int) -> dict[str, Tensor]:
        """Random inputs, near the observations that the normalisers have seen."""
        rng, module = np.random.default_rng(rows), self.module
        normalizers = dict(module.observations.normalizers)
        values = []
        for path in self.seen:
            space = copy.deepcopy(tree.get(self.nest, path))
            space.seed(rows)
            if np.issubdtype(space.dtype, np.floating):
                drawn = rng.normal(size=(rows, *space.shape))
                if path in normalizers:
                    drawn = drawn / normalizers[path].scale.numpy() + normalizers[path].shift.numpy()
                drawn = drawn.clip(space.low, space.high)
            else:
                drawn = np.array([space.sample() for _ in range(rows)])
            values.append(drawn.astype(spaces.stored_dtype(space)))
        if module.spaces.masked:
            layout = spaces.MaskLayout(module.spaces.action)
            masks = rng.random((rows, layout.size)) < 0.7
            values.append(masks | layout.dead_ends(masks)[:, None])
        if self.recurrent:
            firsts = [first.detach().numpy() for first in tree.leaves(module.initial_state())]
            values += [(first + rng.random((rows, *first.shape))).astype(first.dtype) for first in firsts]
            values.append(np.zeros(rows, bool))
        return {name: torch.from_numpy(value) for name, value in zip(self.inputs, values, strict=True)}


def export(path: str | Path, out: str | Path, checkpoint: str = "last", **options: Any) -> str:
    """Write the policy of the run at `path` to `out`. Returns a description of the file's inputs and outputs.

    `options` are those of `graftrl.load_policy`. The file is kept only if onnxruntime gives the policy's actions.
    """
    extras.require("onnx", "onnx", "onnxscript", "onnxruntime")
    import onnxruntime

    policy = graftrl.load_policy(path, checkpoint, **options)
    if not isinstance(policy, graftrl.Policy):
        raise GraftError(f"A {type(policy).__name__} prepares its inputs in Python, so it cannot be exported.")
    if type(policy).act is not graftrl.Policy.act:
        graftrl.notify(
            f"the file takes the module's observations, without what {type(policy).__name__}.act does first."
        )
    acting = Acting(policy.module.cpu()).eval()
    with output.replacing(out, [".onnx"]) as scratch:
        _write(acting, scratch)
        session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        for rows in TRIAL_ROWS:
            _compare(acting, session, acting.example(rows))
    return "\n".join(
        f"  {role:<8}{value.name:<24}{value.type[7:-1]} [{', '.join(map(str, value.shape))}]"
        for role, values in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for value in values
    )


def _write(acting: Acting, file: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    example = tuple(acting.example(3).values())
    try:
        with torch.no_grad(), _quietly():
            program = torch.onnx.export(
                acting,
                example,
                input_names=acting.inputs,
                output_names=acting.outputs,
                dynamic_shapes=(tuple({0: "rows"} for _ in example),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise GraftError(f"{type(acting.module).__name__} cannot be written as ONNX: {reason}") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # It holds this machine's paths, and lines of the module's source.
    program.save(file, external_data=False)


def _compare(acting: Acting, session: Any, inputs: dict[str, Tensor]) -> None:
    found = session.run(acting.outputs, {name: tensor.numpy() for name, tensor in inputs.items()})
    with torch.no_grad():
        wanted = acting(*inputs.values())
    for name, theirs, ours in zip(acting.outputs, found, wanted, strict=True):
        close = theirs.shape == ours.shape and np.isclose(theirs, ours.numpy(), rtol=1e-3, atol=1e-4)
        # Rounding may settle a near tie between discrete actions the other way.
        if np.mean(close) < (1 if ours.is_floating_point() else 0.95):
            raise GraftError(
                f"Under onnxruntime, the exported {name} differs from the policy's, so no file is written. "
                "Look in the module for randomness, and for state that is kept in Python."
            )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's remarks on torch's own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _name(root: str, path: tree.Path) -> str:
    return ".".join([root, *map(str, path)])


def _names(root: str, nest: Any) -> list[str]:
    return [_name(root, path) for path, _ in tree.items(nest)]
