import pytest
import torch
from torch import nn

import graftrl
from graftrl import GraftError, Loss, Term
from helpers import Line


class Descending(graftrl.Learner):
    """Plain gradient descent on whatever loss the test gives it."""

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=self.config.lr)

    def loss(self, batch):
        return self.formula(self.module(batch)["value"], batch)


def learner_of(formula, kind=Descending, **settings):
    learner = kind(Line(), **{"lr": 1.0} | settings)
    learner.formula = formula
    return learner


def batch_of(obs, weight=None, **columns):
    weight = torch.ones(len(obs)) if weight is None else torch.tensor(weight).float()
    return {"obs": torch.tensor(obs).float()[:, None], "weight": weight} | columns


def slope_after(learner, *batches):
    for batch in batches:
        learner.update(batch)
    return learner.module.slope.item()


def test_the_loss_is_a_weighted_mean():
    assert slope_after(learner_of(lambda v, b: v), batch_of([1, 4], [2, 1])) == pytest.approx(-2)
    assert slope_after(learner_of(lambda v, b: v), batch_of([1, 1, 4])) == pytest.approx(-2)


@pytest.mark.parametrize("size", [1, 2, 3, 9])
def test_micro_batches_add_up_to_the_whole(size):
    learner = learner_of(lambda v, b: Loss(v + b["obs"][:, 0], priority=b["obs"][:, 0]), micro_batch_size=size)
    update = learner.update(batch_of([4, 0, 0, 8], [1, 3, 0, 4]))
    assert learner.module.slope.item() == pytest.approx(-4.5)
    assert learner.metrics()["loss"] == pytest.approx(4.5)
    assert update.priority.tolist() == [4, 0, 0, 8]


def test_terms_are_reduced_apart_and_summed():
    learner = learner_of(lambda v, b: Loss({"all": v + 1, "last": Term(v + 5, b["own"])}) + 2 * v)
    assert slope_after(learner, batch_of([1, 3], own=torch.tensor([0.0, 7]))) == pytest.approx(-(2 + 3 + 4))
    assert learner.metrics() == pytest.approx({"all": 1, "last": 5, "loss": 6, "grad_norm": 9})


def test_metrics_are_weighted_across_updates():
    learner = learner_of(lambda v, b: Loss(0 * v, metrics={"seen": b["obs"][:, 0], "one": torch.ones(())}))
    slope_after(learner, *(batch_of([n] * n) for n in (1, 2, 3, 4)))
    metrics = learner.metrics()
    assert (metrics["seen"], metrics["one"]) == pytest.approx((3, 1))


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda v, b: v.mean(), "Leave out the .mean"),
        (lambda v, b: v[:, None], r"shape \[3, 1\]"),
        (lambda v, b: (v - b["obs"]) ** 2, "squeeze"),
        (lambda v, b: ((v - b["obs"]) ** 2).mean(-1), "every row with every other"),
        (lambda v, b: v + nn.functional.huber_loss(v, b["obs"]), "every row with every other"),
        (lambda v, b: b["obs"][:, 0], "does not depend on any parameter"),
        (lambda v, b: None, "must be a tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_misshapen_loss_is_an_error_that_says_how_to_mend_it(formula, advice):
    with pytest.raises(GraftError, match=advice):
        learner_of(formula).update(batch_of([1, 2, 3]))


def test_meant_broadcasts_pass():
    def formula(value, batch):
        return (value[:, None] - value[None, :]).sum(-1) + (value[:, None] * torch.ones(3)).sum(-1)

    assert slope_after(learner_of(formula), batch_of([1, 2, 3])) == pytest.approx(-6)


def test_nothing_is_stepped_without_weight():
    learner = learner_of(lambda v, b: v, type("WithAdam", (Descending,), {"optimizer": graftrl.Learner.optimizer}))
    moved = slope_after(learner, batch_of([1]))
    assert moved == pytest.approx(-1)
    assert slope_after(learner, batch_of([1], [0])) == moved


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_gradient_never_reaches_the_weights(bad, notices):
    learner = learner_of(lambda v, b: v)
    assert slope_after(learner, batch_of([1]), batch_of([bad]), batch_of([1])) == -2
    assert learner.metrics()["skipped_updates"] == 1
    assert "NaN or infinite" in notices()[0]


def test_clipping_and_schedules():
    learner = learner_of(lambda v, b: v, lr="1..0", max_grad_norm=2)
    learner.advance(25, 100)
    assert slope_after(learner, batch_of([10])) == pytest.approx(-1.5)


def test_objectives_have_their_own_parameters_and_periods():
    class Two(graftrl.Learner):
        def setup(self):
            self.other = nn.Parameter(torch.zeros(()))

        def loss(self, batch):
            return self.module(batch)["value"] + self.other

        def objectives(self):
            return [
                graftrl.Objective(self.loss, torch.optim.SGD(self.module.parameters(), lr=1), "first"),
                graftrl.Objective(self.loss, torch.optim.SGD([self.other], lr=10), "second", every=2),
            ]

    learner = Two(Line())
    assert slope_after(learner, *[batch_of([1])] * 3) == -3
    assert learner.other.item() == -10
    assert {"first_loss", "second_loss"} <= learner.metrics().keys()


def test_a_stop_skips_the_step():
    learner = learner_of(lambda v, b: Loss(v, stop=b["obs"].sum() > 1))
    assert not learner.update(batch_of([1])).stop
    assert learner.update(batch_of([2])).stop
    assert learner.module.slope.item() == -1


def test_a_target_holds_weights_and_statistics_until_it_is_synced():
    source = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    nn.init.zeros_(source[0].weight)
    hard, soft = graftrl.Target(source), graftrl.Target(source, tau=0.2)
    nn.init.constant_(source[0].weight, 5)
    source[1].running_mean.fill_(5)

    def held(target):
        return target.network[0].weight.item(), target.network[1].running_mean.item()

    assert held(hard) == (0, 0)
    hard.sync()
    soft.sync()
    assert (held(hard), held(soft)) == ((5, 5), (1, 1))
    assert not hard.train().network.training


def test_the_learner_moves_its_targets_and_then_calls_after_step():
    class Following(Descending):
        def setup(self):
            self.target, self.seen = graftrl.Target(self.module, every=2), []

        def after_step(self, batch):
            self.seen.append(self.target(batch)["value"].item())

    learner = learner_of(lambda v, b: v, Following)
    slope_after(learner, *[batch_of([1])] * 4)
    assert learner.seen == [0, -2, -2, -4]


def test_lazy_outputs_are_computed_once_in_the_mode_of_their_forward():
    weight, calls = torch.ones(1, requires_grad=True), []
    with torch.no_grad():
        outputs = graftrl.Outputs(used=lambda: calls.append(1) or 2 * weight, unused=lambda: 1 / 0)
    assert not outputs["used"].requires_grad
    assert (outputs | {"more": 1})["used"].item() == 2
    assert calls == [1]


def test_a_loss_can_be_scaled():
    learner = learner_of(lambda v, b: torch.tensor(2.0) * Loss({"own": Term(v, b["weight"])}) + 0.5 * Loss(v))
    assert slope_after(learner, batch_of([1])) == -2.5


def test_a_rate_computed_from_a_schedule_is_refused_and_a_constant_one_is_left_to_a_scheduler():
    class Tripled(Descending):
        def optimizer(self, parameters):
            return torch.optim.SGD(parameters, lr=3 * self.config.lr)

    with pytest.raises(GraftError, match="would not follow it"):
        Tripled(Line(), lr="0..1")
    learner = learner_of(lambda v, b: v)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(learner.optimizers[0], 0.5)
    for step in range(3):
        learner.advance(step, 3)
        learner.update(batch_of([1]))
        scheduler.step()
    assert learner.module.slope.item() == -1.75


def test_a_target_follows_buffers_that_a_move_has_replaced():
    source = torch.nn.BatchNorm1d(1)
    target = graftrl.Target(source)
    torch.nn.ModuleList([source, target]).double()  # As a move to a GPU does.
    source.running_mean.fill_(5)
    target.sync()
    assert target.network.running_mean.item() == 5
