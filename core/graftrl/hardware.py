"""What `auto` and none choose, by the size of the networks: threads, device, and whether to compile."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from graftrl.errors import GraftError

SMALL_NETWORK = 100_000
"""With fewer parameters, a second thread costs more than it gives."""
LARGE_NETWORK = 5_000_000
"""With more, or with convolutions, the matrix products are the whole cost and compiling gains nothing."""


def device(name: str) -> torch.device:
    if name.startswith("cuda") and (torch.device(name).index or 0) >= torch.cuda.device_count():
        raise GraftError(f"device={name}, but torch finds {torch.cuda.device_count()} CUDA devices.")
    return torch.device("cpu" if name == "auto" else name)


def gains_from_capture(module: nn.Module) -> bool:
    convolves = any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in module.modules())
    on_cpu = all(parameter.is_cpu for parameter in module.parameters())
    return on_cpu and not convolves and _size(module) < LARGE_NETWORK


def best_threads(module: nn.Module) -> int:
    return 1 if _size(module) < SMALL_NETWORK else torch.get_num_threads()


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
