"""Where the learners leave their addresses for each other."""

import datetime
import time
from typing import Any

import ray
import torch.distributed as dist
from ray.experimental import internal_kv

MEETING = datetime.timedelta(minutes=2)
"""How long learners that have started may take to find each other."""


class MeetingPlace(dist.Store):  # type: ignore[name-defined, misc]
    """Ray's own table. Torch's `TCPStore` would listen on every interface, and ask DNS the name of each client."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._prefix = f"graftrl/{name}/"

    def set(self, key: str, value: Any) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return internal_kv._internal_kv_get(self._prefix + key)

    def check(self, keys: list[str]) -> bool:
        return all(internal_kv._internal_kv_exists(self._prefix + key) for key in keys)

    def wait(self, keys: list[str], timeout: datetime.timedelta = MEETING) -> None:
        end = time.monotonic() + timeout.total_seconds()
        while not self.check(keys):
            if time.monotonic() > end:
                raise RuntimeError(f"a learner did not come within {timeout}")
            time.sleep(0.01)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True)

    @staticmethod
    def own_address() -> str:
        address: str = ray.util.get_node_ip_address()
        return address
