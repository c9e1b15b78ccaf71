"""Capture must never change a result. Each case trains twice, compiled and eagerly, and compares."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import graftrl
from graftrl.capture import compiler, decompositions
from graftrl.capture.accelerator import Accelerator
from graftrl.capture.sharing import Sharing, WrittenInPlace
from graftrl_ppo import PPOLearner
from helpers import Line, assert_same_state, small_ppo

UPDATES = 24


class Scaled(graftrl.Learner):
    """Fits a line with its loss multiplied by `factor()`, which each case draws from its own kind of state."""

    def setup(self):
        self.number, self.array, self.count = 1.0, np.ones(1, np.float32), 0
        self.ticks, self.generator = itertools.count(), random.Random(0)
        self.register_buffer("held", torch.ones(()))
        self.dropout = nn.Dropout(1.0)

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=self.config.lr)

    def factor(self, batch):
        return self.held

    def change(self, update):
        """Runs between updates."""

    def loss(self, batch):
        return (self.module(batch)["value"] - 1).square() * self.factor(batch)


class Counter(Scaled):
    def factor(self, batch):
        self.count += 1
        return 1 / self.count


class Iterator(Scaled):
    def factor(self, batch):
        return 1 / (1 + next(self.ticks))


class Float(Scaled):
    def factor(self, batch):
        return self.number

    def change(self, update):
        self.number *= 0.9


class FloatChangedAfterStep(Float):
    change = Scaled.change

    def after_step(self, batch):
        self.number *= 0.9


class Array(Scaled):
    def factor(self, batch):
        return torch.as_tensor(self.array)

    def change(self, update):
        self.array = self.array * 0.9


class EvalMode(Scaled):
    def factor(self, batch):
        return 1 + self.dropout(self.held)

    def change(self, update):
        self.dropout.train(update < 10)


class Hooked(Scaled):
    def change(self, update):
        if update == 10:
            self.module.register_forward_hook(lambda module, inputs, outputs: {"value": 2 * outputs["value"]})


class PythonRandom(Scaled):
    def factor(self, batch):
        return random.random()


class OwnPythonRandom(Scaled):
    def factor(self, batch):
        return self.generator.random()


class NumpyRandom(Scaled):
    def factor(self, batch):
        return np.random.rand()


class ReboundBuffer(Scaled):
    def change(self, update):
        self.held = self.held * 0.9


class BufferChangedInPlace(Scaled):
    def change(self, update):
        self.held.mul_(0.9)


class BranchInsideTry(Scaled):
    def factor(self, batch):
        try:
            if batch["obs"].sum() > 0:
                return 2.0
        except Exception:
            pass
        return 1.0


class RareBranch(Scaled):
    def factor(self, batch):
        return 1.0 if self.updates % 10 else 0.9


class RareRandomBranch(Scaled):
    def factor(self, batch):
        return 5.0 if random.random() < 0.1 else 1.0


class OwnOptimizer(Scaled):
    def optimizer(self, parameters):
        class Slowing(torch.optim.SGD):
            def step(self):
                self.param_groups[0]["lr"] *= 0.9
                super().step()

        return Slowing(parameters, lr=0.1)


def slopes(kind, mode, steady=False):
    """The slope after each update. In a steady stretch, as in an iteration, captures go unchecked."""
    random.seed(0)
    np.random.seed(0)
    accelerator = Accelerator(mode)
    accelerator.chosen["the update"] = True
    learner = kind(Line(), graftrl.Context(accelerator=accelerator), lr=0.05)
    rows = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    storage, found = {"obs": rows, "weight": torch.ones(64)}, []
    with accelerator.steady() if steady else contextlib.nullcontext():
        for update in range(UPDATES):
            learner.update(graftrl.Rows(storage, torch.arange(update, update + 4)))
            learner.change(update)
            found.append(learner.module.slope.item())
    return found, accelerator.chosen["the update"]


@pytest.mark.parametrize(
    ("kind", "stays_compiled"),
    [
        (Scaled, True),
        (ReboundBuffer, True),
        (BufferChangedInPlace, True),
        (EvalMode, True),
        (Hooked, True),
        *((kind, False) for kind in (Float, FloatChangedAfterStep, RareBranch, Array, Counter, Iterator)),
        *((kind, False) for kind in (PythonRandom, OwnPythonRandom, NumpyRandom, RareRandomBranch)),
        *((kind, False) for kind in (BranchInsideTry, OwnOptimizer)),
    ],
)
def test_python_state_is_never_frozen(kind, stays_compiled, notices):
    steady = kind.change is Scaled.change
    found, compiled = slopes(kind, "auto", steady)
    assert found == pytest.approx(slopes(kind, "off")[0], rel=1e-4)
    assert compiled == stays_compiled
    assert len(notices()) == (0 if stays_compiled else 1)
    assert all("runs eagerly" in line and "\n" not in line for line in notices())


def test_on_is_an_error_where_capture_is_impossible():
    with pytest.raises(graftrl.GraftError, match=r"cannot be captured: it changes Python state"):
        slopes(Counter, "on")


def test_without_a_compiler_it_runs_eagerly(monkeypatch, tmp_path, notices):
    monkeypatch.setenv("GRAFTRL_CACHE", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert slopes(Scaled, "auto") == (slopes(Scaled, "off")[0], False)
    assert "compiler" in notices()[0]


class WithExtraTerm(PPOLearner):
    def loss(self, batch):
        loss = 0.9 * super().loss(batch) * self.config.value_weight + 0.1 * self.module(batch)[
            "dist"
        ].mean.square().sum(-1)
        loss += 0.01 * torch.rand_like(batch["weight"]) * self.module(batch)["value"]
        loss -= 0.01 * self.module(batch)["dist"].log_prob(batch["action"])
        return 0.01 * self.module(batch)["value"] + loss - 0.01 * self.module(batch)["dist"].entropy()


def pendulum(**settings):
    chosen = {"learner": WithExtraTerm, "lr": "3e-3..0@0.8", "clip": "0.2..0.1", "target_kl": 2e-5, "steps": 320}
    return small_ppo("Pendulum-v1", **chosen | settings)


def test_compiled_ppo_agrees_with_eager_resumes_exactly_and_compiles_once(tmp_path, monkeypatch):
    eager = pendulum(accelerate="off").train()
    compiled = pendulum(accelerate="on").train()
    torch.testing.assert_close(compiled.module.state_dict(), eager.module.state_dict(), rtol=1e-3, atol=1e-5)
    assert compiled.learner.updates == eager.learner.updates < 40  # The KL stop has acted, alike in both.
    for ours, theirs in zip(compiled.history, eager.history, strict=True):
        for name in ("loss", "policy_loss", "value_loss", "entropy", "kl", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5)

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", None)
    pendulum(accelerate="on", out=tmp_path).train(until=160)
    resumed = graftrl.load(tmp_path, learner=WithExtraTerm, quiet=True).train()
    assert_same_state(resumed.state_dict(), compiled.state_dict())
    assert pendulum(accelerate="on", lr=1e-4, clip=0.3, entropy=0.01).train(until=64).steps == 64


def test_a_captured_update_skips_what_an_eager_one_does():
    learner = Scaled(Line(), graftrl.Context(accelerator=Accelerator("on")), lr=0.05)
    storage = {"obs": torch.ones(64, 1), "weight": torch.ones(64)}
    storage["obs"][4:8], storage["weight"][8:12] = torch.inf, 0
    found = []
    for start in (0, 4, 8, 12):
        learner.update(graftrl.Rows(storage, torch.arange(start, start + 4)))
        found.append(learner.module.slope.item())
    assert found == pytest.approx([0.1, 0.1, 0.1, 0.19])
    assert learner.metrics()["skipped_updates"] == 1


def test_auto_chooses_by_the_length_of_the_run_and_stores_its_choice(tmp_path):
    assert small_ppo(steps=10_000).train(until=1).accelerator.chosen == {}
    small_ppo(steps=10**6, out=tmp_path).train(until=1)
    assert graftrl.load(tmp_path).accelerator.chosen == {"acting": True, "the update": True}


def test_the_cache_tells_constants_and_layouts_apart():
    def key(constant, example):
        graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: x * torch.tensor([1.0, constant]))(example)
        return compiler._key(graph, [example])

    square = torch.ones(2, 2)
    assert key(2, square) == key(2, 3 * square)
    assert len({key(2, square), key(3, square), key(2, square.t()), key(2, square.double())}) == 4


def test_the_compiled_tanh_is_torchs_to_rounding():
    sizes = torch.logspace(-30, 3, 100_001)
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    torch.testing.assert_close(decompositions.tanh(x), x.tanh(), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x: (x @ x).tanh() + (x @ x).tanh(), 1),
        (lambda x: nn.functional.dropout(x) @ x + nn.functional.dropout(x) @ x, 2),
        (lambda x: (x @ x).add_(1) + x @ x, 2),
        (lambda x: x @ x + x.mul_(2) @ x, 2),
    ],
)
def test_repeated_work_is_shared_only_where_it_is_the_same(function, products):
    traced = torch.fx.experimental.proxy_tensor.make_fx(Sharing(torch.fx.symbolic_trace(function)).run)(
        torch.ones(2, 2)
    )
    assert traced.code.count("aten.mm") == products


def test_a_shared_result_that_is_then_written_to_is_noticed():
    with pytest.raises(WrittenInPlace):
        Sharing(torch.fx.symbolic_trace(lambda x: x @ x + (x @ x).add_(1))).run(torch.ones(2, 2))


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_spelt_out_products_equal_torchs_in_every_shape_and_layout(flips):
    generator = torch.Generator().manual_seed(0)
    for rows, inner, columns in itertools.product((1, 3, 9, 200), repeat=3):
        left, right = (
            torch.randn(shape[::-1], generator=generator).T if flip else torch.randn(shape, generator=generator)
            for shape, flip in zip([(rows, inner), (inner, columns)], flips, strict=True)
        )
        bias = torch.randn(columns, generator=generator)
        found = decompositions.DECOMPOSITIONS[torch.ops.aten.addmm.default](bias, left, right)
        torch.testing.assert_close(found, torch.addmm(bias, left, right), atol=1e-4, rtol=1e-5)
        assert found.is_contiguous()
