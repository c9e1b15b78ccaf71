"""The vanilla policy gradient (REINFORCE; Williams, 1992). Read this file first.

Play some whole episodes. Then make each action more likely, in proportion to the return that followed it:

    loss = −log π(action | obs) · G,    where G_t = Σ γ^k · reward_{t+k}
"""

import graftrl
from graftrl import Batch, returns


class VPGLearner(graftrl.Learner):
    """The policy gradient on whole returns, with an optional baseline and entropy bonus."""

    class Config(graftrl.Learner.Config):
        baseline: bool = False
        """Subtract a learned value from the returns, which lowers the gradient's variance."""
        entropy: graftrl.Coefficient = 0.0
        """The weight of the entropy bonus."""

    config: Config

    def prepare(self, rollout: Batch) -> Batch:
        """Runs once on each rollout. The columns that it adds reach `loss`."""
        next_value = None
        if self.config.baseline:
            # A time limit is not an end, so the value stands for the rewards that it cut off.
            _, next_value = returns.values(self.module, rollout)
        return rollout | {"returns": returns.discounted(rollout, self.gamma, next_value)}

    def loss(self, batch: Batch) -> graftrl.Loss:
        """One value for each row. The base class weights them, averages them and takes the step."""
        outputs = self.module(batch)
        advantage, terms = batch["returns"], {}
        if self.config.baseline:
            advantage = batch["returns"] - outputs["value"]
            terms["value_loss"] = 0.5 * advantage.square()

        dist = outputs["dist"]
        entropy = dist.entropy()
        terms["policy_loss"] = -dist.log_prob(batch["action"]) * advantage.detach()
        terms["entropy_loss"] = -self.config.entropy * entropy
        return graftrl.Loss(terms, metrics={"entropy": entropy})


class VPG(graftrl.Algorithm):
    """The vanilla policy gradient: ten whole episodes, then one gradient step."""

    defaults = {
        "module": "graftrl/actor-critic",
        "learner": VPGLearner,
        "steps": 500_000,
        "episodes": 10,
        "num_envs": 10,
        "hidden": (64,),
        "activation": "relu",
        "lr": 5e-4,
    }
