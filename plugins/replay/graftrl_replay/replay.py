"""`Replay`: what all replay buffers do, whatever they store."""

import abc
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
import pydantic
import torch
from pydantic import Field

import graftrl
from graftrl import GraftError
from graftrl_nets import WarmUp
from graftrl_replay.eviction import Eviction
from graftrl_replay.ledger import Ledger, Slots
from graftrl_replay.samplers import SAMPLERS, Sampler
from graftrl_replay.sum_tree import Floats, highest, lowest
from graftrl_replay.table import as_array

T = TypeVar("T")


class Draw(NamedTuple):
    """One shard's items, as their slots, with the sampler's weights if it has any."""

    slots: Slots
    weight: Floats | None
    moment: tuple[int, int] = (0, 0)
    """How many items had been added by then, and how many were held."""


class Replay(graftrl.Buffer[T]):
    """Capacity, eviction, sampling and the pace of updates. A subclass stores the items, in numbered slots."""

    class Config(graftrl.Buffer.Config):
        capacity: graftrl.Count = 1_000_000
        """The most items to hold."""
        batch_size: graftrl.Count = 256
        """Items in a batch."""
        shards: graftrl.Count = 1
        """Batches that are drawn together, one for each data-parallel learner."""
        max_age: Annotated[int, Field(ge=0)] | None = None
        """Evict an item once the policy is more than this many versions past its own."""
        max_uses: graftrl.Count | None = None
        """Evict an item once it has been in this many draws."""
        sampler: Any = "uniform"
        """uniform, prioritized, newest, or your subclass of graftrl_replay.Sampler."""
        eviction: graftrl.Reference | None = None
        """Your subclass of graftrl_replay.Eviction."""
        priority_exponent: Annotated[float, Field(ge=0, le=1)] = 0.6
        """α: from uniform draws at 0 to draws in proportion to priority at 1."""
        priority_correction: graftrl.Probability = "0.4..1"
        """β: how much of the bias of prioritised draws their weights undo."""
        learning_starts: Annotated[int, Field(ge=0)] = 0
        """Items to add before the first update."""
        train_every: graftrl.Count = 1
        """Items to add between rounds of updates."""
        gradient_steps: graftrl.Count = 1
        """Draws in a round of updates."""
        save_contents: bool = True
        """Keep the items in checkpoints. Without them, a resumed run fills the buffer anew."""
        seed: Annotated[int, Field(ge=0)] | None = None
        """Seeds the draws; none means the run's seed."""

        @pydantic.field_validator("sampler")
        @classmethod
        def _known_sampler(cls, sampler: Any) -> Any:
            if isinstance(sampler, str) and ":" in sampler:
                sampler = graftrl.references.resolve(sampler)
            elif isinstance(sampler, str) and (name := sampler.lower().replace("ised", "ized")) in SAMPLERS:
                return name
            if not (isinstance(sampler, type) and issubclass(sampler, Sampler)):
                raise ValueError(f"expected {', '.join(SAMPLERS)}, or a subclass of graftrl_replay.Sampler")
            return sampler

        @pydantic.field_validator("eviction")
        @classmethod
        def _known_eviction(cls, eviction: Any) -> Any:
            if eviction is not None and not (isinstance(eviction, type) and issubclass(eviction, Eviction)):
                raise ValueError("expected a subclass of graftrl_replay.Eviction")
            return eviction

        def unused(self) -> dict[str, str]:
            if SAMPLERS.get(self.sampler, self.sampler).uses_priorities:
                return {}
            return dict.fromkeys(("priority_exponent", "priority_correction"), "it needs sampler=prioritized")

    config: Config
    _loading = False

    def __init__(self, context: graftrl.Context | None = None, /, **settings: Any) -> None:
        self.in_run = context is not None
        super().__init__(context, **settings)
        for name, reason in self.config.unused().items():
            if name in settings and not self.in_run:  # A run passes all settings, and has checked the user's.
                raise GraftError(f"The setting {name!r} would have no effect: {reason}.")

    def configure(self, settings: dict[str, Any], device: torch.device) -> None:
        super().configure(settings, torch.device("cpu"))  # Rules run on the host, and must not wait for a GPU.

    def setup(self) -> None:
        config = self.config
        if config.capacity < config.shards * config.batch_size:
            raise GraftError(
                f"capacity={config.capacity:,} can never fill a draw of {config.shards * config.batch_size:,}. "
                "Raise it, or lower batch_size."
            )
        self.check_fits(0)
        if config.seed is not None:
            self.rng = np.random.default_rng(config.seed)
        self.ledger = Ledger(config.capacity)
        self.sampler: Sampler = SAMPLERS.get(config.sampler, config.sampler)(self.ledger, config, self.rng)
        self.eviction: Eviction = (config.eviction or Eviction)(self.ledger, config, self.rng)
        self._counts_uses = bool(config.max_uses or config.eviction) or config.sampler not in SAMPLERS
        self._rounds = self._rounds_before = 0
        self._learning_from: tuple[Any, Draw] | None = None

    def attach(self, module: graftrl.RLModule) -> None:
        if isinstance(module, WarmUp):
            module.learning_starts = self.config.learning_starts

    def __len__(self) -> int:
        return self.ledger.size

    @abc.abstractmethod
    def read(self, draw: Draw) -> Any:
        """The batch of a draw. Read it before anything more is added or drawn."""

    def sample(self, *, version: int = 0) -> list[Any] | None:
        """A batch for each shard. With too few items, None, and no item counts as used."""
        draws = self.draw(version=version)
        return None if draws is None else [self.read(draw) for draw in draws]

    def draw(self, *, version: int = 0) -> list[Draw] | None:
        """As `sample`, but what it gives is for `read` and `prioritize`."""
        self.evict(version=version)
        size, shards = self.draw_size(), self.config.shards
        if self.ledger.size < size * shards:
            return None
        slots, weight = self.sampler.draw(size * shards)
        if self._counts_uses:
            self.ledger.uses[slots] += 1
        self.sampler.drawn(slots)
        self.eviction.drawn(slots)
        moment = self.ledger.added, self.ledger.size
        if shards == 1:
            return [Draw(slots, weight, moment)]
        parts = [slice(shard * size, (shard + 1) * size) for shard in range(shards)]
        return [Draw(slots[part], None if weight is None else weight[part], moment) for part in parts]

    def draw_size(self) -> int:
        return self.config.batch_size

    def evict(self, *, version: int = 0) -> None:
        """Evict what is too old at this version, or used up."""
        if len(expired := self.eviction.expired(version)):
            self._remove(expired)

    def prioritize(self, draw: Draw, priorities: Any) -> None:
        """Set the priority of each item of a draw. One that has been evicted since is passed over."""
        if not self.sampler.uses_priorities:
            raise GraftError("Priorities would have no effect: they need sampler=prioritized.")
        values = as_array(priorities).astype(np.float32, copy=False)
        if values.shape != draw.slots.shape:
            raise GraftError(
                f"The priorities have shape {list(values.shape)}, but the draw has {len(draw.slots)} items."
            )
        if not (lowest(values) >= 0 and highest(values) < np.inf):
            raise GraftError("Priorities must be finite, and not negative.")
        slots, ledger = draw.slots, self.ledger
        if (ledger.added, ledger.size) != draw.moment:
            serials = ledger.serial.take(slots)
            held = (serials > 0) & (serials <= draw.moment[0])
            slots, values = slots[held], values[held]
        if len(slots):
            self.sampler.prioritize(slots, values)

    def batches(self, *, version: int = 0) -> Iterator[Any]:
        """The updates that the items added since the last call have earned."""
        config, added = self.config, self.ledger.added
        rounds = added // config.train_every
        due = rounds - max(self._rounds, (config.learning_starts - 1) // config.train_every)
        self._rounds_before, self._rounds = self._rounds, rounds
        for _ in range(due * config.gradient_steps):
            for draw in self.draw(version=version) or ():
                self._learning_from = self.for_learner(draw), draw
                yield self._learning_from[0]

    def revisit(self) -> None:
        self._rounds = self._rounds_before

    def for_learner(self, draw: Draw) -> Any:
        """What `batches` yields for a draw."""
        return self.read(draw)

    def feedback(self, batch: Any, update: graftrl.Update) -> None:
        if not self.sampler.uses_priorities:
            return
        if self._learning_from is None or self._learning_from[0] is not batch:
            raise GraftError("`feedback` takes the batch that `batches` gave last. For any other, use `prioritize`.")
        if update.priority is None:
            raise GraftError("Prioritised replay needs a priority for each row: return Loss(..., priority=error).")
        priorities = self.item_priorities(batch, np.abs(as_array(update.priority)))
        if np.isfinite(priorities).all():  # Otherwise the learner has skipped this update, and says so.
            self.prioritize(self._learning_from[1], priorities)

    def item_priorities(self, batch: Any, priorities: Floats) -> Floats:
        """One priority for each item, from one for each row of its batch."""
        return priorities

    def scheduled(self) -> dict[str, float]:
        return {name: value for name, value in super().scheduled().items() if name not in self.config.unused()}

    def metrics(self) -> dict[str, float]:
        return {"buffer_size": len(self)}

    def claim(self, count: int, version: int) -> Slots:
        """Slots for `count` new items, at most `capacity`, for which others are evicted if need be."""
        ledger = self.ledger
        while (lacking := ledger.size + count - ledger.capacity) > 0:
            if not len(surplus := self.eviction.surplus(lacking)):
                raise GraftError(f"The buffer is full, and {type(self.eviction).__name__}.surplus evicts nothing.")
            self._remove(surplus)
        slots = ledger.add(count, version)
        self.sampler.added(slots)
        self.eviction.added(slots)
        return slots

    def _remove(self, slots: Slots) -> None:
        if self.config.eviction is not None:
            slots = np.unique(slots)
            if slots[0] < 0 or slots[-1] >= self.ledger.extent or not self.ledger.serial[slots].all():
                raise GraftError(f"{type(self.eviction).__name__} evicts a slot that holds no item.")
        self.ledger.remove(slots)
        self.sampler.removed(slots)
        self.eviction.removed(slots)
        self.release(slots)

    def release(self, slots: Slots) -> None:
        """Let go of what these slots held."""

    def check_fits(self, item_bytes: int) -> None:
        """Refuse a capacity for which there is not the memory."""
        config, host = self.config, torch.device("cpu")
        # While a checkpoint is loaded, its copy is in memory already.
        contents, copies = config.capacity * item_bytes, 1 + (config.save_contents and not self._loading)
        needs = {host: config.capacity * Ledger.BYTES_PER_SLOT * copies + contents * (copies - 1)}
        needs[self.context.device] = needs.get(self.context.device, 0) + contents
        for device, needed in needs.items():
            if needed > (free := graftrl.hardware.free_memory(device)):
                saving = ", or spare the copy that a checkpoint makes with save_contents=false"
                raise GraftError(
                    f"capacity={config.capacity:,} needs {'' if item_bytes else 'at least '}{_gigabytes(needed)} of "
                    f"memory on {device}, where {_gigabytes(free)} are free. "
                    f"Lower it{saving if config.save_contents and device == host else ''}."
                )

    @abc.abstractmethod
    def dump_contents(self) -> Any:
        """A copy of the stored items, as tensors and plain data."""

    @abc.abstractmethod
    def load_contents(self, contents: Any) -> None:
        """Store again what `dump_contents` gave. The ledger is loaded already."""

    def state_dict(self) -> dict[str, Any]:
        if not self.config.save_contents:
            return super().state_dict()
        return super().state_dict() | {
            "capacity": self.config.capacity,
            "last_rounds": self._rounds - self._rounds_before,
            "ledger": self.ledger.state_dict(),
            "sampler": self.sampler.state_dict(),
            "eviction": self.eviction.state_dict(),
            "contents": self.dump_contents(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        filled = "ledger" in state and state["ledger"]["added"] > 0
        if filled and state["capacity"] != self.config.capacity:
            raise GraftError(f"The saved buffer has capacity={state['capacity']:,}, which cannot be changed.")
        self._loading = True
        try:
            self.setup()
            super().load_state_dict(state)
            if filled:
                self.ledger.load_state_dict(state["ledger"])
                self.sampler.load_state_dict(state["sampler"])
                self.eviction.load_state_dict(state["eviction"])
                self.load_contents(state["contents"])
                self._rounds = self.ledger.added // self.config.train_every
                self._rounds_before = self._rounds - state["last_rounds"]
        finally:
            self._loading = False


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e9 else 3}f} GB"
