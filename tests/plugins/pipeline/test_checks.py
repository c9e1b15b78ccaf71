import pytest
import torch

import graftrl
from helpers import Counting
from plugins.pipeline.small import Dial, Reward, pipeline

PPO = {"steps": 32, "losses": "ppo"}


class Needs(graftrl.Learner):
    class Config(graftrl.Learner.Config):
        column: str = "reward"
        output: str = "value"

    def loss(self, batch):
        return self.module(batch)[self.config.output] * batch[self.config.column]


class Averages(graftrl.Learner):
    def loss(self, batch):
        return self.module(batch)["value"].mean()


class TwoSteps(Needs):
    def objectives(self):
        return 2 * list(super().objectives())


NEEDS = {"losses": {"needs": Needs}}


@pytest.mark.parametrize(
    ("stage", "run", "message"),
    [
        ({"losses": "ppo"}, {}, "'late' has no end"),
        ({"losses": "ppo", "until": "episode_return > 9"}, {}, "'late' has no end"),
        ({"losses": "ppo"}, {"steps": 32}, "leaves none for the stage 'late'"),
        (PPO, {"steps": 1000}, "add up to 64"),
        ({"steps": 32}, {}, "no losses"),
        (PPO | {"losses": "pop"}, {}, "stages.late: Unknown learner 'pop'"),
        (PPO | {"losses": Needs}, {}, "gets its name"),
        (PPO | {"storage": "rollouts"}, {}, "Unknown buffer 'rollouts'. Did you mean 'rollout'"),
        (PPO | {"clipp": 0.1}, {}, "'stages.late.clipp'. Did you mean 'clip'"),
        (PPO | {"untill": "a>1"}, {}, "Did you mean 'until'"),
        (PPO, {"batch_sise": 8}, "Did you mean 'batch_size'"),
        (PPO, {"learner": "ppo"}, "A stage names its `losses`"),
        (PPO | {"lr": -1}, {}, "stages.late: Bad setting learner.lr"),
        (PPO | {"teacher_forcing": 1}, {}, "no effect: there is no expert"),
        (PPO | {"sequence_length": 4}, {}, "no effect: the storage 'rollout' is made once"),
        (PPO | {"losses": {"ppo": 1, "aux": {"lr": 1}}}, {"losses": {"aux": Reward}}, "no effect: a sum takes it"),
        (PPO | {"lr": 1, "components": {"c": {"lr": 2}}}, {}, "'stages.late.lr' would have no effect"),
        (PPO | {"components": {"c": {"losses": "vpg"}}}, {}, "'stages.late.losses' would have no effect"),
        (PPO, NEEDS, "No stage uses losses.needs"),
        (PPO | {"losses": {"ppo": {"epochs": 11}}}, {}, "11 epochs, and its storage has 10"),
        (PPO | {"losses": "ppo,two"}, {"losses": {"two": TwoSteps}}, "its own `objectives`"),
        (PPO | {"losses": "ppo,vpg"}, {}, "different values in the column 'returns'"),
        (PPO | {"env": "none"}, {}, "no env to fill the storage 'rollout'"),
        (PPO | {"env": "none", "storage": "replay", "num_envs": 2}, {}, "no storage here takes an env's steps"),
        (PPO | {"eval_env": "CartPole-v1"}, {}, "no effect: the run's own env evaluates"),
        (PPO | {"env": "CartPoll-v1"}, {}, "stages.late: Cannot make the env"),
        (PPO | {"env": "Acrobot-v1"}, {}, "stages.late: The policy was made for"),
        (PPO | {"expert": "info"}, {}, "gave no 'expert_action'"),
        (PPO | {"freeze": "acter"}, {}, "Did you mean 'actor'"),
        (PPO | {"until": "soon"}, {}, "expected a comparison"),
        (PPO | {"until": "episode_retrun > 9"}, {}, "Did you mean 'episode_return'"),
        (PPO | {"until": "eval_return > 9"}, {}, "needs eval_every"),
        (PPO | {"losses": "dagger"}, {}, "'dagger' needs 'expert_action'"),
        (PPO | {"losses": "ppo,needs", "column": "cost"}, NEEDS, "'needs' needs 'cost'.*have: action, advantage"),
        (PPO | {"losses": "needs", "output": "depth"}, NEEDS, "'needs' needs 'depth'.*gives: dist, value"),
        (PPO | {"losses": "ppo,mean"}, {"losses": {"mean": Averages}}, "Leave out the .mean"),
    ],
)
def test_a_later_stages_mistake_is_refused_at_the_start(stage, run, message):
    with pytest.raises(graftrl.GraftError, match=message):
        pipeline({"first": PPO, "late": stage}, **run)


@pytest.mark.parametrize(
    ("stages", "message"), [([PPO], "entry for each name"), ({}, "at least 1"), ({"a.b": PPO}, "name")]
)
def test_stages_are_a_table_of_names(stages, message):
    with pytest.raises(graftrl.GraftError, match=message):
        pipeline(stages)


def test_an_output_that_prepare_lacks_is_named():
    with pytest.raises(graftrl.GraftError, match="needs 'value'"):
        graftrl.make("pipeline", "CartPole-v1", module=Dial, stages={"s": PPO})


def test_a_column_from_the_envs_info_passes(notices):
    stage = {"steps": 32, "losses": "needs", "column": "cost", "info_columns": "cost"}
    assert pipeline({"s": stage}, Counting, **NEEDS).train().steps == 32
    assert not notices()


def test_a_failure_that_real_data_may_mend_is_only_a_notice(notices):
    class Picky(Needs):
        def prepare(self, rollout):
            assert rollout["obs"].abs().max() < 1
            return rollout

    run = pipeline({"s": {"steps": 2, "losses": "picky"}}, losses={"picky": Picky}, rollout_steps=1)
    assert run.train().steps == 2
    assert ["made-up data" in notice for notice in notices()] == [True]


def test_the_rehearsal_trains_no_layer_that_a_loss_is_given():
    class Given(Reward):
        class Config(Reward.Config):
            head: graftrl.Reference

        def setup(self):
            self.head = self.config.head

    head = torch.nn.Linear(4, 1)
    before = head.weight.clone()
    run = pipeline({"s": PPO | {"losses": "aux"}}, losses={"aux": {"type": Given, "head": head}})
    assert torch.equal(head.weight, before)
    run.train()
    assert not torch.equal(head.weight, before)


def test_the_rehearsal_changes_nothing():
    stages = {"a": PPO | {"losses": "ppo,aux"}, "b": PPO}
    first, second = (pipeline(stages, losses={"aux": Reward}, rehearse=flag).train() for flag in (True, False))
    assert first.history[-1] | {"seconds": 0} == second.history[-1] | {"seconds": 0}
