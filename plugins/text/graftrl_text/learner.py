"""Group relative policy optimisation: a reply is as good as its reward is above those of its group."""

import operator
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import graftrl
from graftrl import Batch, Term
from graftrl_text import losses
from graftrl_text.causal_lm import CausalLM

Positive = Annotated[float, Field(gt=0)]

_SETTINGS_OF = {
    "grpo": ("clip_low", "clip_high"),
    "dapo": ("clip_low", "clip_high", "dual_clip"),
    "gspo": ("clip_low", "clip_high"),
    "cispo": ("ratio_cap",),
    "sapo": ("tau_positive", "tau_negative"),
}


class GRPOLearner(graftrl.Learner):
    """GRPO, DAPO, GSPO, CISPO or SAPO, with an optional KL divergence from the starting model. A row is a reply."""

    class Config(graftrl.Learner.Config):
        loss: Literal["grpo", "dapo", "gspo", "cispo", "sapo"] = "grpo"
        """grpo, dapo, gspo, cispo or sapo."""
        lr: graftrl.Rate = 5e-6
        """The learning rate; 1e-4 by default under lora_rank."""
        max_grad_norm: Positive | None = 1.0
        """Gradients are scaled down to this norm."""
        kl: graftrl.Rate = 0.0
        """The weight of the KL divergence from the model that the run began with."""
        scale_advantages: bool = True
        """Divide advantages by their group's deviation."""
        clip_low: graftrl.Probability = 0.2
        """How far the probability ratio may fall below 1 before its gradient stops."""
        clip_high: graftrl.Rate | None = None
        """How far it may rise above 1; none means 0.28, or 0.2 under gspo."""
        dual_clip: Annotated[float, Field(gt=1)] = 3.0
        """dapo: the greatest ratio that counts against a reply."""
        ratio_cap: Positive = 5.0
        """cispo: the greatest ratio."""
        tau_positive: Positive = 1.0
        """sapo: how steep the gate is for a positive advantage."""
        tau_negative: Positive = 1.05
        """sapo: how steep it is for the others."""

        def unused(self) -> dict[str, str]:
            others = {name for names in _SETTINGS_OF.values() for name in names} - set(_SETTINGS_OF[self.loss])
            unused = dict.fromkeys(sorted(others), f"loss={self.loss} does not use it")
            return unused | {"micro_batch_size": "text is split by micro_batch_tokens"}

    config: Config
    module: CausalLM

    def setup(self) -> None:
        self.reference: nn.ParameterList | None = None
        if self.config.kl > 0 or "kl" in self.scheduled():
            # Only what is trained is copied, so under an adapter the reference is the adapter as it began.
            copies = (parameter.detach().clone() for parameter in self.module.trained().values())
            self.reference = nn.ParameterList(copies).requires_grad_(False)

    def optimizer(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return super().optimizer([parameter for parameter in parameters if parameter.requires_grad])

    def prepare(self, rollout: Batch) -> Batch:
        """Each column of the `[group_size, prompts]` rollout is a group."""
        if self.reference is not None and self.updates == 0:  # `init_from` may have changed the weights since `setup`.
            for kept, parameter in zip(self.reference, self.module.trained().values(), strict=True):
                kept.copy_(parameter.detach())
        weight = rollout["weight"]
        advantage = losses.group_advantages(rollout["reward"], weight, self.config.scale_advantages)
        if self.config.loss in ("dapo", "cispo"):  # Averaging over tokens is a weight equal to the length.
            weight = weight * rollout["sampled"].sum(-1)
        return rollout | {"advantage": advantage, "weight": weight}

    def split(self, batch: Any) -> Sequence[Batch]:
        runs = self.module.micro_batches(batch | {"sampled": self.needed(batch)})
        return [graftrl.tree.map(operator.itemgetter(rows), batch) for rows in runs]

    def needed(self, batch: Batch) -> Tensor:
        """The tokens that can have a gradient. Those of a group whose rewards tie cannot, and are not computed."""
        rows = (batch["weight"] > 0) & ((batch["advantage"] != 0) | (self.reference is not None))
        rows[0] |= ~rows.any()  # The optimiser still takes its step, on a gradient of zero.
        needed: Tensor = batch["sampled"] & rows[:, None]
        return needed

    def loss(self, batch: Batch) -> graftrl.Loss:
        sampled, needed = batch["sampled"], self.needed(batch)
        asked = batch | {"sampled": needed}
        reference = None if self.reference is None else self._reference_log_prob(asked)
        log_prob = torch.where(needed, self.module(asked)["log_prob"], batch["log_prob"])
        ratio = losses.ratio(log_prob, batch["log_prob"])
        loss = self.token_loss(log_prob, batch)

        def metric(values: Tensor) -> Term:
            return Term(losses.token_mean(values.detach(), needed), needed.sum(-1) * (batch["weight"] > 0).float())

        metrics = {"ratio": metric(ratio), "surprisal": metric(-log_prob)}
        if reference is not None:
            kl = torch.where(needed, losses.k3(log_prob, reference), 0)
            loss, metrics["kl"] = loss + self.config.kl * kl, metric(kl)
        row_loss = losses.token_mean(loss, sampled)
        if self.config.loss == "grpo":
            row_loss = row_loss * sampled.sum(-1) / self.module.config.max_reply_tokens
        return graftrl.Loss(row_loss, metrics=metrics, priority=batch["advantage"].abs())

    def token_loss(self, log_prob: Tensor, batch: Batch) -> Tensor:
        """`[B, L]`, or `[B, 1]` for a loss on whole replies. Override this for another relative."""
        config, advantage = self.config, batch["advantage"][:, None]
        ratio = losses.ratio(log_prob, batch["log_prob"])
        high = (0.2 if config.loss == "gspo" else 0.28) if config.clip_high is None else config.clip_high
        match config.loss:
            case "dapo":
                return losses.dual_clipped(ratio, advantage, config.clip_low, high, config.dual_clip)
            case "cispo":
                return losses.cispo(ratio, advantage, log_prob, config.ratio_cap)
            case "sapo":
                return losses.sapo(ratio, advantage, config.tau_positive, config.tau_negative)
            case "gspo":
                ratio = losses.token_mean(ratio.log(), batch["sampled"]).exp()[:, None]
        return losses.clipped(ratio, advantage, config.clip_low, high)

    def _reference_log_prob(self, batch: Batch) -> Tensor:
        assert self.reference is not None
        with torch.no_grad():
            weights = dict(zip(self.module.trained(), self.reference, strict=True))
            log_prob: Tensor = torch.func.functional_call(self.module, weights, (batch,))["log_prob"]
        return log_prob
