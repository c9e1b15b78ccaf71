"""One policy's decisions, logged as they come and cut into `[T, N]` rollouts."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from graftrl import tree

Columns = dict[str, Any]


class Ledger:
    """A row is an agent's view on its turn, and what it then did. It closes at that agent's next view.

    An agent has a lane, one of the rollout's N, from its first turn until its episode ends.
    """

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.rows = 0
        self.views: list[Columns] = []
        self.acted: list[Columns] = []
        """These follow `views` row for row, but for the last views, which are yet to be acted on."""
        self.closed: list[tuple[int, int, float, bool, bool, int]] = []
        """Row, lane, reward, terminated, truncated, and the successor's row, or `~i` for the ith last view."""
        self.infos: list[Columns] = []
        self.discounted = np.zeros(0)
        self._free = list(range(lanes))

    def take_lane(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self.lanes += 1
        return self.lanes - 1

    def free_lane(self, lane: int) -> None:
        heapq.heappush(self._free, lane)

    def cut(self, last_views: Columns | None, open_rows: Sequence[int]) -> Columns | None:
        """The closed rows, each lane's first and its padding after. The `open_rows`, in order, become 0, 1, ..."""
        if not self.closed:
            return None
        views = tree.gather(np.concatenate, self.views + ([] if last_views is None else [last_views]))
        acted = tree.gather(np.concatenate, self.acted)
        closed = np.array(self.closed, np.float64)
        row, lane, successor = closed[:, [0, 1, 5]].astype(np.int64).T
        successor = np.where(successor < 0, self.rows + ~successor, successor)

        counts = np.bincount(lane, minlength=self.lanes)
        valid = np.arange(counts.max())[:, None] < counts
        places = np.zeros(valid.shape, np.int64)
        places.T[valid.T] = lane.argsort(kind="stable")
        columns: Columns = _take(views, row[places]) | _take(acted, row[places])
        columns |= {f"next_{name}": column for name, column in _take(views, successor[places]).items()}
        columns |= _take(tree.gather(np.array, self.infos), places) if self.infos else {}
        columns |= {
            "reward": closed[places, 2],
            "terminated": closed[places, 3] != 0,
            "truncated": closed[places, 4] != 0,
            "valid": valid,
        }

        kept = np.array(open_rows, np.int64)
        self.views = [_take(views, kept)]
        self.acted = [_take(acted, kept[kept < len(tree.leaves(acted)[0])])]
        self.rows, self.closed, self.infos = len(kept), [], []
        self.discounted = np.pad(self.discounted, (0, self.lanes - len(self.discounted)))
        return columns

    def state_dict(self) -> dict[str, Any]:
        """Valid between rollouts, when no row is closed."""
        names = ("lanes", "rows", "views", "acted", "discounted", "_free")
        return {name.lstrip("_"): getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lanes, self.rows, self.discounted = state["lanes"], state["rows"], state["discounted"]
        self.views, self.acted, self._free = list(state["views"]), list(state["acted"]), list(state["free"])


def _take(columns: Columns, rows: np.ndarray) -> Columns:
    taken: Columns = tree.map(lambda column: column[rows], columns)
    return taken
