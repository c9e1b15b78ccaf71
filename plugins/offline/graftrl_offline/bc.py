"""Behaviour cloning: make the logged actions likely.

loss = −log π(action | obs)
"""

import graftrl
from graftrl import Batch


class BCLearner(graftrl.Learner):
    """The negative log-likelihood of the logged actions."""

    class Config(graftrl.Learner.Config):
        entropy: graftrl.Coefficient = 0.0
        """The weight of the entropy bonus."""

    config: Config

    def loss(self, batch: Batch) -> graftrl.Loss:
        if "expert_action" in batch:
            raise graftrl.GraftError(
                "These rows hold the policy's own actions. To learn the expert's, use the loss 'dagger'."
            )
        dist = self.module(batch)["dist"]
        log_likelihood, entropy = dist.log_prob(batch["action"]), dist.entropy()
        return graftrl.Loss(
            -log_likelihood - self.config.entropy * entropy,
            metrics={"log_likelihood": log_likelihood, "entropy": entropy},
        )


class BC(graftrl.Algorithm):
    """Behaviour cloning from a Minari dataset or a table."""

    # The network is PPO's, so that `init_from` takes a clone online.
    defaults = {
        "collector": "graftrl-offline/minari",
        "module": "graftrl/actor-critic",
        "learner": BCLearner,
        "batch_size": 256,
        "lr": 3e-3,
    }
