"""Which row follows which, for n-step returns and sequences."""

import zlib
from typing import Any

import numpy as np

from graftrl import Batch, tree
from graftrl_replay.ledger import Ledger, Slots
from graftrl_replay.table import as_array

_ARRAYS = ("following", "following_serial", "ends_episode")


class Streams:
    """A stream is one column of the rollouts. A link names the serial too, so it lapses when its row is evicted."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._following, self._following_serial = np.zeros((2, ledger.capacity), np.int64)
        self._ends_episode = np.zeros(ledger.capacity, bool)
        self._last: dict[int, tuple[int, int, int]] = {}
        """For each stream, its last row's slot and serial, and a checksum of that row's `next_obs`."""

    def link(self, slots: Slots, streams: Slots, rows: Batch) -> None:
        """Hear of new rows, in order of time, and of the stream that each belongs to."""
        serial = self._ledger.serial
        self._ends_episode[slots] = as_array(rows["terminated"]) | as_array(rows["truncated"])
        order = streams.argsort(kind="stable")
        chain, streams = slots[order], streams[order]
        self._following[chain[:-1]], self._following_serial[chain[:-1]] = chain[1:], serial[chain[1:]]
        lasts = [*np.flatnonzero(streams[1:] != streams[:-1]).tolist(), len(chain) - 1]
        self._following_serial[chain[lasts]] = 0
        obs, next_obs = ([as_array(leaf) for leaf in tree.leaves(rows[name])] for name in ("obs", "next_obs"))
        for first, last in zip([0, *(last + 1 for last in lasts)], lasts, strict=False):
            stream, slot = int(streams[first]), chain[first]
            before, its_serial, expected = self._last.get(stream, (0, -1, 0))
            # A column may pass to another agent or worker between rollouts, so it must go on where it stopped.
            if serial[before] == its_serial and (self._ends_episode[before] or expected == _sum(obs, order[first])):
                self._following[before], self._following_serial[before] = slot, serial[slot]
            self._last[stream] = int(chain[last]), int(serial[chain[last]]), _sum(next_obs, order[last])

    def cut(self) -> None:
        self._last.clear()

    def walk(self, starts: Slots, length: int, within_episode: bool) -> Slots:
        """`[length, *starts.shape]`: each start and the rows after it. Where they run out, the last repeats."""
        path = [starts]
        for _ in range(length - 1):
            here = path[-1]
            following, serial = self._following[here], self._following_serial[here]
            goes_on = (serial > 0) & (self._ledger.serial[following] == serial)
            path.append(np.where(goes_on & ~self._ends_episode[here] if within_episode else goes_on, following, here))
        return np.stack(path)

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, f"_{name}")[: self._ledger.extent].copy() for name in _ARRAYS}
        return arrays | {"last": dict(self._last)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _ARRAYS:
            getattr(self, f"_{name}")[: self._ledger.extent] = state[name]
        self._last = dict(state["last"])


def _sum(leaves: list[np.ndarray], row: int) -> int:
    return zlib.crc32(b"".join(leaf[row].tobytes() for leaf in leaves))
