"""Runs a traced graph on a GPU as a CUDA graph: one launch in place of one for each operation."""

import warnings

import torch
from torch import Tensor, fx

from graftrl.capture.accelerator import Uncapturable
from graftrl.errors import notify


class Program:
    """A recording holds addresses, so it is replayed only on tensors that lie where its own did.

    The first call at new addresses runs operation by operation, which is also the warm-up that recording
    needs. Recording runs nothing, so every call takes effect exactly once.
    """

    def __init__(self, name: str, graph: fx.GraphModule) -> None:
        values = [node.meta.get("val") for node in graph.graph.nodes]
        devices = {value.device for value in values if isinstance(value, Tensor)}
        if len(devices) > 1:
            raise Uncapturable(f"it uses tensors on several devices ({', '.join(sorted(map(str, devices)))})")
        self._name, self._graph, self._device = name, graph, devices.pop()
        self._addresses: list[int] = []
        self._recording: torch.cuda.CUDAGraph | None = None
        self._outputs: list[Tensor] = []
        self._waits: bool | None = None

    @torch.no_grad()
    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        addresses = [tensor.data_ptr() for tensor in inputs]
        if addresses != self._addresses or self._waits:
            self._addresses, self._recording = addresses, None
            return self._first_call(inputs) if self._waits is None else list(self._graph(*inputs))
        with torch.cuda.device(self._device):
            if self._recording is None:
                recording = torch.cuda.CUDAGraph()
                with torch.cuda.graph(recording, stream=torch.cuda.Stream()):
                    self._outputs = list(self._graph(*inputs))
                self._recording = recording
            self._recording.replay()
        return [output.clone() for output in self._outputs]  # The next replay writes over them.

    def _first_call(self, inputs: list[Tensor]) -> list[Tensor]:
        """Find whether an operation waits for the GPU, as `torch.normal` does. No recording can hold that."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as heard:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = list(self._graph(*inputs))
            finally:
                torch.cuda.set_sync_debug_mode(before)
        self._waits = any("called a synchronizing" in str(warning.message) for warning in heard or ())
        if self._waits:
            notify(f"{self._name} runs without a CUDA graph: one of its operations waits for the GPU.")
        return outputs
