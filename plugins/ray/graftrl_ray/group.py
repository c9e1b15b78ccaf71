"""`Group`: the learners' exchanges, through torch.distributed. It leaves torch's default group to the user."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from graftrl import GraftError
from graftrl_ray.environment import environment
from graftrl_ray.errors import Broken

WAITING = datetime.timedelta(minutes=30)
"""How long one may wait for another's gradient."""


class Group:
    """Gloo on the CPU and NCCL on GPUs, on the interface that Ray uses. Rank 0 is the run's own process."""

    def __init__(self, name: str, rank: int, size: int, device: torch.device) -> None:
        from graftrl_ray.meeting import MEETING, MeetingPlace

        self.rank, self.size, self.device = rank, size, device
        store = self._store = MeetingPlace(name)
        host = store.own_address()
        named = [card for card, found in psutil.net_if_addrs().items() if any(a.address == host for a in found)]
        unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
        with environment({name: card for name in unset for card in named}), _failing_as_broken():
            if device.type == "cuda":
                self._backend: Any = dist.ProcessGroupNCCL(store, rank, size)  # type: ignore[call-arg]
            else:
                self._backend = dist.ProcessGroupGloo(store, rank, size, MEETING)
            self.finish()  # NCCL connects at its first exchange.
        if rank == 0:
            store.clear()

    def leave(self) -> None:
        """Close the connections, so that any exchange that waits for this learner fails at once."""
        if self._backend is not None and self.device.type == "cuda":
            self._backend.abort()
        self._backend = None

    def broadcast(self, tensor: Tensor) -> None:
        self._exchange("broadcast", tensor, dist.BroadcastOptions())

    def reduce(self, tensor: Tensor) -> None:
        """Rank 0 gets the sum."""
        self._exchange("reduce", tensor, dist.ReduceOptions())

    def stack(self, scalar: Tensor) -> Tensor:
        """Every learner's `scalar`, with gradients."""
        if scalar.dim():
            raise GraftError("With several learners, graftrl.mean, std and standardize take one number a row.")
        stacked: Tensor = _Stack.apply(scalar, self)  # type: ignore[no-untyped-call]
        return stacked

    def add_up(self, numbers: Tensor, finished: bool = False) -> Tensor:
        """The sum of `[size]` numbers over the learners, who each say whether their loss has come to its end."""
        message = torch.cat([numbers.to(self.device, torch.float64), torch.tensor([finished], device=self.device)])
        self._exchange("allreduce", message, dist.AllreduceOptions())
        if 0 < message[-1] < self.size:
            raise GraftError(
                "The loss uses graftrl.mean, std, standardize or a Term on some shards of a batch and not on others. "
                "With several learners, it must not branch on its rows."
            )
        return message[:-1].to(numbers)

    def finish(self) -> None:
        self.add_up(torch.zeros(self.size), finished=True)

    def _exchange(self, kind: str, tensor: Tensor, options: Any) -> None:
        options.timeout = WAITING
        with _failing_as_broken():
            getattr(self._backend, kind)([tensor], options).wait()


@contextlib.contextmanager
def _failing_as_broken() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Broken(str(error)) from None


class _Stack(torch.autograd.Function):
    """Every learner's loss may depend on this one's number, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(context: Any, scalar: Tensor, group: Group) -> Tensor:
        context.group = group
        numbers = scalar.new_zeros(group.size)
        numbers[group.rank] = scalar
        return group.add_up(numbers)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.add_up(gradient)[context.group.rank], None
