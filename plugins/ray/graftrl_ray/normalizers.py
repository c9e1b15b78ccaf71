"""What the workers' normalisers learn, merged into the run's as if those had seen every row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

import graftrl
from graftrl import Batch, Normalizer


@dataclass
class Lesson:
    """What one normaliser was told during one rollout."""

    moments: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)
    commit_before: bool = False
    commit_after: bool = False
    scale: Tensor | None = None
    """As its last commit left it."""


def normalizers(module: graftrl.RLModule) -> list[Normalizer]:
    return [layer for layer in module.modules() if isinstance(layer, Normalizer)]


class Tap:
    """Listens to a worker's normaliser, which works on as usual."""

    def __init__(self, normalizer: Normalizer) -> None:
        self.normalizer, self._lesson = normalizer, Lesson()
        self._merge, self._commit = normalizer.merge, normalizer.commit
        vars(normalizer).update(merge=self.merge, commit=self.commit)

    def merge(self, count: int, variance: Tensor, mean: Tensor) -> None:
        self._merge(count, variance, mean)
        self._lesson.moments.append((count, variance, mean))

    def commit(self) -> None:
        self._commit()
        self._lesson.scale = self.normalizer.scale.clone()
        if self._lesson.moments:
            self._lesson.commit_after = True
        else:
            self._lesson.commit_before = True

    def take(self) -> Lesson:
        lesson, self._lesson = self._lesson, Lesson()
        return lesson


def learn(module: graftrl.RLModule, lessons: Sequence[Sequence[Lesson]], rollouts: Sequence[Batch]) -> None:
    """Teach the run's normalisers each worker's `lessons`, and give the rewards the scale that results."""
    taught = dict(zip(normalizers(module), zip(*lessons, strict=True), strict=True))
    for normalizer, each in taught.items():
        if any(lesson.commit_before for lesson in each):
            normalizer.commit()
        for lesson in each:
            for count, variance, mean in lesson.moments:
                normalizer.merge(count, variance.to(module.device), mean.to(module.device))
        if any(lesson.commit_after for lesson in each):
            normalizer.commit()
    for worker, rollout in enumerate(rollouts):
        several = isinstance(module, graftrl.MultiRLModule)
        for owner, rows in [(module[name], own) for name, own in rollout.items()] if several else [(module, rollout)]:  # type: ignore[index]
            if (
                owner.reward_normalizer is not None
                and (used := taught[owner.reward_normalizer][worker].scale) is not None
            ):
                rows["reward"] = rows["reward"] * (owner.reward_normalizer.scale.item() / used.item())
