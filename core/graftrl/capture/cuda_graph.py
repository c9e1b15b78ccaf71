"""Runs a traced graph on a GPU as a CUDA graph: one launch in place of one for each operation."""

import torch
from torch import Tensor, fx

from graftrl.capture.accelerator import Uncapturable


class Program:
    """A recording holds addresses, so it is replayed only on tensors that lie where its own did.

    The first call at new addresses runs operation by operation, which is also the warm-up that recording
    needs. Recording runs nothing, so every call takes effect exactly once.
    """

    def __init__(self, graph: fx.GraphModule) -> None:
        values = [node.meta.get("val") for node in graph.graph.nodes]
        devices = {value.device for value in values if isinstance(value, Tensor)}
        if len(devices) > 1:
            raise Uncapturable(f"it uses tensors on several devices ({', '.join(sorted(map(str, devices)))})")
        self._graph, self._device = graph, devices.pop()
        self._addresses: list[int] = []
        self._recording: torch.cuda.CUDAGraph | None = None
        self._outputs: list[Tensor] = []

    @torch.no_grad()
    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        addresses = [tensor.data_ptr() for tensor in inputs]
        if addresses != self._addresses:
            self._addresses, self._recording = addresses, None
            return list(self._graph(*inputs))
        with torch.cuda.device(self._device):
            if self._recording is None:
                recording = torch.cuda.CUDAGraph()
                with torch.cuda.graph(recording, stream=torch.cuda.Stream()):
                    self._outputs = list(self._graph(*inputs))
                self._recording = recording
            self._recording.replay()
        return [output.clone() for output in self._outputs]  # The next replay writes over them.
