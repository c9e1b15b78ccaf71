"""The machine: its free memory, and what `auto` and none choose by the size of the networks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

from graftrl.errors import GraftError

SMALL_NETWORK = 100_000
"""With fewer parameters, a second thread or a GPU costs more than it gives."""
SMALL_BATCH = 10_000_000
"""With as many parameters times rows in a batch, even a small network gains from more threads."""
LARGE_NETWORK = 5_000_000
"""With more, or with convolutions, the matrix products are the whole cost and compiling gains nothing."""
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def device(name: str) -> torch.device:
    if name.startswith("cuda") and (torch.device(name).index or 0) >= torch.cuda.device_count():
        raise GraftError(f"device={name}, but torch finds {torch.cuda.device_count()} CUDA devices.")
    return torch.device("cpu" if name == "auto" else name)


def best_device(module: nn.Module) -> torch.device:
    heavy = _convolves(module) or _size(module) >= SMALL_NETWORK
    return torch.device("cuda" if heavy and torch.cuda.is_available() else "cpu")


def free_memory(device: torch.device) -> int:
    """The bytes that can still be had on `device`."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # There is no container, or its limit is "max".
        free = min(free, int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free


def gains_from_capture(module: nn.Module) -> bool:
    # On a GPU even a CNN spends much of its time on launches, which a CUDA graph saves.
    on_cpu = all(parameter.is_cpu for parameter in module.parameters())
    return _size(module) < LARGE_NETWORK and not (on_cpu and _convolves(module))


def best_threads(module: nn.Module, batch_size: int | None = None) -> int:
    small = _size(module) < SMALL_NETWORK and _size(module) * (batch_size or 1) < SMALL_BATCH
    return 1 if small else torch.get_num_threads()


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _convolves(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in module.modules())
