"""The vanilla policy gradient for several agents, whose policies are heads on one encoder.

    loss = Σ over policies of the mean over that policy's rows of −log π(action | encoder(obs)) · G

One optimiser descends that sum, so each head gets its own policy's gradient and the encoder gets them all.
"""

from typing import Self

import torch
from torch import Tensor, nn

import graftrl
from graftrl import Batch, tree
from graftrl_multiagent.encoders import split_encoder
from graftrl_nets import hold_if_frozen, mlp


class Head(graftrl.RLModule):
    """One policy. It is handed its `features`, or computes them when it has been loaded alone."""

    def attach(self, inlet: nn.Module, encoder: nn.Module, hidden: tuple[int, ...]) -> None:
        self.inlet, self.encoder = inlet, encoder
        example = tree.map(lambda feature: torch.zeros(2, *feature.shape), self.observations.nest)
        self.head = mlp(encoder.eval()(inlet(example)).shape[-1], hidden, self.dist_size)

    def inputs(self, batch: Batch) -> Tensor:
        return self.inlet(self.observations.encode(batch["obs"]))  # type: ignore[no-any-return]

    def forward(self, batch: Batch) -> graftrl.Outputs:
        features = batch["features"] if "features" in batch else self.encoder(self.inputs(batch))
        return graftrl.Outputs(dist=self.distribution(self.head(features), batch))


class SharedEncoderModule(graftrl.MultiRLModule):
    """One encoder, run once over all agents' rows, and a head for each policy."""

    class Config(graftrl.MultiRLModule.Config):
        encoder: graftrl.Reference | None = None
        """Your nn.Module from observations to `[B, features]`, or a function of their space that makes one."""
        encoder_size: graftrl.Count = 64
        """The width of the default encoder, a linear layer, and of the input layers that differing observations get."""
        hidden: graftrl.Sizes = (64,)
        """The widths of each head's hidden layers."""

        def unused(self) -> dict[str, str]:
            return {"critic_only": "there is no critic"}

    config: Config

    def setup(self) -> None:
        if any(member.extra["central"] for member in self.spaces.members.values()):
            raise graftrl.GraftError("The setting 'central_critic' would have no effect: there is no critic.")
        inlets, self.encoder = split_encoder(self.spaces.members, self.config.encoder_size, self.config.encoder)
        for name, spaces in self.spaces.members.items():
            self.members[name] = head = Head(spaces, normalize=self.config.normalize)
            head.attach(inlets[name], self.encoder, self.config.hidden)
            head.device = self.device

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        hold_if_frozen(self.encoder)
        return self

    def share(self, batch: Batch) -> Batch:
        inputs = [self[name].inputs(rows) for name, rows in batch.items()]  # type: ignore[operator]
        features = self.encoder(tree.gather(torch.cat, inputs))
        each = features.split([len(tree.leaves(own)[0]) for own in inputs])
        return {name: batch[name] | {"features": own} for name, own in zip(batch, each, strict=True)}


class SharedEncoderLearner(graftrl.Learner):
    """The policy gradient of all policies at once. Rollouts and batches hold each one's rows under its name."""

    class Config(graftrl.Learner.Config):
        def unused(self) -> dict[str, str]:
            return {"micro_batch_size": "the policies' rows are taken together"}

    def prepare(self, rollout: Batch) -> Batch:
        return {name: own | {"returns": graftrl.returns.discounted(own, self.gamma)} for name, own in rollout.items()}

    def loss(self, batch: Batch) -> graftrl.Loss:
        outputs, terms = self.module(batch), {}
        for name, rows in batch.items():
            log_prob = outputs[name]["dist"].log_prob(rows["action"])
            terms[f"{name}/loss"] = graftrl.Term(-log_prob * rows["returns"], rows["weight"])
        return graftrl.Loss(terms)


class SharedEncoderVPG(graftrl.Algorithm):
    """The vanilla policy gradient with a head for each agent on one shared encoder."""

    defaults = {
        "collector": "graftrl/pettingzoo",
        "module": SharedEncoderModule,
        "learner": SharedEncoderLearner,
        "env": "pettingzoo:graftrl/cartpoles-v0",
        "mapping": "each",
        "episodes": 10,
        "num_envs": 10,
        "lr": 1e-2,
    }
