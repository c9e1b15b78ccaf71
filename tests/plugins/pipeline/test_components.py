import pytest
import torch

import graftrl
from helpers import assert_same_state, small_ppo
from plugins.pipeline.small import Push, Recording, Reward, on_dial, one_stage, pipeline

PUSHES = {"up": {"type": Push, "slope": 1}, "down": {"type": Push, "slope": -10}}


class AdamPush(Push):
    optimizer = graftrl.Learner.optimizer


@pytest.mark.parametrize("settings", [{}, {"memory": "gru", "lr": "1e-2..0", "target_kl": 1e-4}])
def test_one_stage_of_ppo_is_ppo(settings):
    ours = pipeline({"only": {"steps": 256, "losses": "ppo"}}, batch_size=16, epochs=2, **settings).train()
    plain = small_ppo(**settings).train()
    assert_same_state(ours.learner.state_dict(), plain.learner.state_dict())
    assert [line["only/main/kl"] for line in ours.history] == [line["kl"] for line in plain.history]


def test_one_stage_of_ppo_has_ppos_defaults():
    ours = graftrl.make("pipeline", "CartPole-v1", stages={"only": {"steps": 1, "losses": "ppo"}}, seed=1, quiet=True)
    plain = graftrl.make("ppo", "CartPole-v1", steps=1, seed=1, quiet=True)
    assert_same_state(ours.train().module.state_dict(), plain.train().module.state_dict())


@pytest.mark.parametrize(("name", "env"), [("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")])
def test_one_stage_of_an_off_policy_loss_is_its_algorithm(name, env):
    settings = {"steps": 48, "iteration_steps": 8, "learning_starts": 16, "capacity": 64, "batch_size": 8}
    plain = graftrl.make(name, env, seed=0, quiet=True, hidden=8, **settings).train()
    same = {key: value for key, value in plain.settings.dump().items() if key.startswith(("module.", "collector."))}
    stages = {"only": {"losses": name, "storage": "replay"}}
    ours = graftrl.make("pipeline", stages=stages, seed=0, quiet=True, **same | settings).train()
    assert_same_state(ours.learner.state_dict(), plain.learner.state_dict())


def test_weighted_losses_sum_into_one_step():
    run = on_dial({"s": {"steps": 8, "losses": {"up": 2, "down": "0.5..0"}}}, losses=PUSHES, lr=0.1).train()
    # The gradient is 2 − 10·0.5, and then 2 − 10·0.25.
    assert run.module.dial.item() == pytest.approx(0.3 + 0.05)
    assert run.learner.updates == run.stage.components["main"].members["down"].updates == 2
    logged = {name: run.history[-1][f"s/main/{name}"] for name in ("up/loss", "down/loss", "down/weight", "loss")}
    assert logged == pytest.approx({"up/loss": 0.3, "down/loss": -3, "down/weight": 0.25, "loss": -0.15})


def test_a_loss_takes_part_in_its_own_number_of_epochs():
    stage = {"steps": 4, "epochs": 5, "losses": {"up": 1, "down": {"epochs": 2}}}
    assert on_dial({"s": stage}, losses=PUSHES, lr=1).train().module.dial.item() == -5 + 2 * 10


def test_components_share_a_storage_with_their_own_batches_and_clips():
    components = {
        "a": {"losses": "up", "batch_size": 2, "epochs": 3},
        "b": {"losses": "down", "max_grad_norm": 2},
    }
    stage = {"steps": 4, "storage": "kept", "components": components}
    run = on_dial({"s": stage}, losses=PUSHES, storages={"kept": Recording}, lr=1).train()
    assert len(run.storages["kept"].rollouts) == 1
    assert run.storages["kept"].sizes == [2] * 6 + [4]
    assert run.module.dial.item() == pytest.approx(-6 + 2)


def test_components_share_a_replay_which_a_stage_without_an_env_can_train_on():
    components = {"a": {"losses": "up"}, "b": {"losses": "down", "gradient_steps": 2}}
    stages = {
        "fill": {"steps": 4, "storage": "replay", "components": components},
        "ponder": {"steps": 16, "storage": "replay", "env": "none", "losses": "up"},
    }
    run = on_dial(stages, losses=PUSHES, lr=1, batch_size=2, capacity=100)
    assert run.train(until=4).module.dial.item() == -4 + 8 * 10
    assert run.train().module.dial.item() == -4 + 8 * 10 - 8
    assert len(run.storages["replay"]) == 4


def test_each_step_goes_to_every_storage():
    components = {"a": {"losses": "ppo", "storage": "first"}, "b": {"losses": "aux", "storage": "second"}}
    parts = {"storages": {"first": Recording, "second": Recording}, "losses": {"aux": Reward}}
    run = one_stage(components=components, run=parts).train()
    (first,), (second,) = run.storages["first"].rollouts, run.storages["second"].rollouts
    assert torch.equal(first["obs"], second["obs"])
    assert first.keys() ^ second.keys() == {"doubled", "value", "advantage", "returns"}


@pytest.mark.parametrize(("own", "moved"), [(False, 0.1 + 0.0670), (True, 0.1)])
def test_components_share_adams_moments_unless_one_has_its_own(own, moved):
    components = {"a": {"losses": "up"}, "b": {"losses": {"up": 0}, "own_optimizer": own}}
    run = on_dial({"s": {"steps": 4, "components": components}}, losses={"up": AdamPush}, lr=0.1).train()
    # Gradients of 1 and 0 give Adam a second step of (0.09 / 0.19) / √(0.000999 / 0.001999).
    assert run.module.dial.item() == pytest.approx(-moved, abs=1e-4)


def test_the_nearest_setting_wins_and_can_switch_one_off():
    components = {
        "pipeline": {"losses": "up"},
        "definition": {"losses": "slow"},
        "component": {"losses": "slow", "lr": 4},
        "use": {"losses": {"up": {"lr": 5}}},
    }
    stages = {
        "first": {"steps": 4, "components": components},
        "second": {"steps": 4, "losses": "slow", "lr": 3, "max_grad_norm": "none"},
    }
    run = on_dial(stages, losses={"up": Push, "slow": {"type": Push, "lr": 2}}, lr=1, max_grad_norm=0.5)
    assert [part.learner.config.lr for part in run.stage.components.values()] == [1, 2, 4, 5]
    assert run.train(until=4).module.dial.item() == pytest.approx(-0.5 * 12, abs=1e-4)
    assert run.train().module.dial.item() == pytest.approx(-6 - 3, abs=1e-4)


def test_a_summed_loss_keeps_its_after_step():
    class Clamped(Push):
        def after_step(self, batch):
            self.module.dial.clamp_(min=-0.25)

    run = on_dial({"s": {"steps": 4, "losses": "up,clamped"}}, losses={"up": Push, "clamped": Clamped}, lr=1)
    assert run.train().module.dial.item() == -0.25


def test_summed_losses_are_captured_as_one_update(monkeypatch, notices):
    stages = {"s": {"steps": 96, "losses": {"ppo": 1, "aux": "1..0"}}}

    def train(accelerate):
        run = pipeline(stages, losses={"aux": Reward}, batch_size=16, epochs=2, accelerate=accelerate)
        if accelerate == "auto":
            run.accelerator.chosen["the update of s/main"] = True
        return run.train(until=32)

    eager, captured = train("off").train(), train("auto")
    eager_steps = []
    hook = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *given: eager_steps.append(1) or hook(*given))
    captured.train()
    assert not eager_steps
    assert not notices()
    assert captured.learner.updates == 12
    torch.testing.assert_close(list(captured.learner.parameters()), list(eager.learner.parameters()))
