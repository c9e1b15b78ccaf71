"""Which slots of a buffer hold an item, in what order the items came, and what is known of each."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]

NO_SLOTS: Slots = np.zeros(0, np.int64)
HOLE = -1


class Ledger:
    """What eviction and sampling rules read. No query scans the buffer.

    `serial`, `version` and `uses` are indexed by slot. Serials number the items from 1 in order of arrival,
    and a free slot's is 0. Uses are counted under `max_uses`, and for a rule of the user's.
    """

    BYTES_PER_SLOT = 56

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.serial, self.version, self.uses, self._place, self._free = np.zeros((5, capacity), np.int64)
        self.size = 0
        self.added = 0
        """Items so far, evicted ones included."""
        self.extent = 0
        """No slot from here on has ever been used."""
        # The queue lists slots from oldest to newest. An evicted one leaves a hole until holes outnumber items.
        self._queue = np.zeros(2 * capacity, np.int64)
        self._head = self._tail = 0
        # The stretch of the queue in which each version lies, and a heap of the versions. Made when first needed.
        self._stretches: dict[int, tuple[int, int]] | None = None
        self._versions: list[int] = []

    def __len__(self) -> int:
        return self.size

    def oldest(self, count: int) -> Slots:
        return self._first(self._queue[self._head : self._tail], count)

    def newest(self, count: int) -> Slots:
        return self._first(self._queue[self._head : self._tail][::-1], count)

    def random(self, count: int, rng: np.random.Generator) -> Slots:
        """`count` different slots, of at least that many."""
        if self.size == self.extent:
            return _different(count, self.size, rng)
        queue, tried = self._queue[self._head : self._tail], count
        while True:
            found = queue.take(_different(min(tried, len(queue)), len(queue), rng))
            found = found if len(queue) == self.size else found[found != HOLE]
            if len(found) >= min(count, self.size):
                return np.asarray(found[:count])
            tried *= 2

    def older_than(self, version: int) -> Slots:
        """The slots of all items of an earlier version, in whatever order the versions came."""
        stretches = self._index_versions() if self._stretches is None else self._stretches
        found = {}
        while self._versions and self._versions[0] < version:
            old = heapq.heappop(self._versions)
            start, end = stretches[old]
            slots = self._queue[max(start, self._head) : min(end, self._tail)]
            slots = slots[(slots != HOLE) & (self.version[slots] == old)]
            if len(slots):
                found[old] = slots
            else:
                del stretches[old]
        for old in found:
            heapq.heappush(self._versions, old)
        return np.concatenate([*found.values()]) if found else NO_SLOTS

    def add(self, count: int, version: int) -> Slots:
        """Take `count` free slots."""
        if self._tail + count > len(self._queue):
            self._close_holes()
        start, end, freed = self._tail, self._tail + count, self.extent - self.size
        if count > freed:
            self._free[freed:count] = np.arange(self.extent, self.size + count)
            self.extent, freed = self.size + count, count
        slots = self._queue[start:end] = self._free[freed - count : freed].copy()
        index, places = (slots.item(), start) if count == 1 else (slots, np.arange(start, end))  # A number is quicker.
        self._place[index] = places
        self.serial[index] = places + (self.added + 1 - start)
        self.version[index] = version
        self.uses[index] = 0
        self._tail, self.size, self.added = end, self.size + count, self.added + count
        if self._stretches is not None:
            if version not in self._stretches:
                heapq.heappush(self._versions, version)
            self._stretches[version] = min(start, self._stretches.get(version, (start,))[0]), end
        return slots

    def remove(self, slots: Slots) -> None:
        """Free `slots`, which are different and in use."""
        queue, freed = self._queue, self.extent - self.size
        index = slots.item() if len(slots) == 1 else slots
        queue[self._place[index]] = HOLE
        self.serial[index] = 0
        self._free[freed : freed + len(slots)] = slots
        self.size -= len(slots)
        while self._head < self._tail and queue[self._head] == HOLE:
            self._head += 1
        while self._head < self._tail and queue[self._tail - 1] == HOLE:
            self._tail -= 1
        if self._tail - self._head > 2 * self.size:
            self._close_holes()

    def _first(self, queue: Slots, count: int) -> Slots:
        if len(queue) == self.size:
            return queue[:count].copy()
        length = count
        while len(found := queue[:length][queue[:length] != HOLE]) < min(count, self.size):
            length *= 2
        return np.asarray(found[:count])

    def _close_holes(self) -> None:
        self._lay_out(self.oldest(self.size), 0)

    def _lay_out(self, queue: Slots, head: int) -> None:
        self._head, self._tail, self._stretches = head, head + len(queue), None
        self._queue[self._head : self._tail] = queue
        places = np.flatnonzero(queue != HOLE)
        self._place[queue[places]] = head + places
        self.size = len(places)

    def _index_versions(self) -> dict[int, tuple[int, int]]:
        places = self._place[self.oldest(self.size)]
        versions = self.version[self._queue[places]]
        known, first = np.unique(versions, return_index=True)
        last = np.unique(versions[::-1], return_index=True)[1]
        self._versions = known.tolist()  # A sorted list is a heap.
        stretches = zip(places[first].tolist(), (places[::-1][last] + 1).tolist(), strict=True)
        self._stretches = dict(zip(self._versions, stretches, strict=True))
        return self._stretches

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name)[: self.extent].copy() for name in ("serial", "version", "uses")} | {
            "queue": self._queue[self._head : self._tail].copy(),
            "head": self._head,
            "free": self._free[: self.extent - self.size].copy(),
            "added": self.added,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.extent, self.added = len(state["serial"]), state["added"]
        for name in ("serial", "version", "uses"):
            getattr(self, name)[: self.extent] = state[name]
        self._free[: len(state["free"])] = state["free"]
        self._lay_out(state["queue"], state["head"])


def _different(count: int, limit: int, rng: np.random.Generator) -> Slots:
    """`count` different numbers below `limit`, every choice and order being equally likely."""
    if count * count < 2 * limit:  # Independent draws may well differ, and cost a third as much.
        numbers = (rng.random(count) * limit).astype(np.int64)
        if not _repeats(numbers):
            return numbers
    return rng.choice(limit, count, replace=False)


def _repeats(numbers: Slots) -> bool:
    if len(numbers) <= 64:  # For so few, a set is quicker than a sort.
        return len(set(numbers.tolist())) < len(numbers)
    in_order = np.sort(numbers)
    return bool(np.count_nonzero(in_order[1:] == in_order[:-1]))
