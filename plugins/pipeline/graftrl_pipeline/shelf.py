"""What outlives a stage: the module, the storages, and the losses' own layers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import graftrl
from graftrl_pipeline.plan import StoragePlan


@dataclass(frozen=True)
class Storage:
    buffer: graftrl.Buffer[Any]
    source: graftrl.Collector | None
    takes_rollouts: bool

    def parts(self) -> dict[str, Any]:
        return {"buffer": self.buffer} | ({} if self.source is None else {"collector": self.source})


class Shelf:
    def __init__(self, plans: Mapping[str, StoragePlan], module: graftrl.RLModule, context: graftrl.Context) -> None:
        self._plans, self.module, self._context = plans, module, context
        self.storages: dict[str, Storage] = {}
        self._layers: dict[str, Tensor] = {}

    def storage(self, name: str) -> Storage:
        """It is made when first asked for."""
        if name not in self.storages:
            plan, own = self._plans[name], self._context.spawn(f"storage {name}")
            # The first draws as the buffer of a plain algorithm would.
            buffer = plan.buffer.build("buffer", self._context if name == next(iter(self._plans)) else own)
            buffer.attach(self.module)
            source = None if plan.source is None else plan.source.build("collector", own)
            self.storages[name] = Storage(buffer, source, plan.takes_rollouts)
        return self.storages[name]

    def keep_only(self, names: Collection[str]) -> None:
        for name in self.storages.keys() - names:
            if (source := self.storages.pop(name).source) is not None:
                source.close()

    def close(self) -> None:
        """The buffers keep their contents."""
        for storage in self.storages.values():
            if storage.source is not None:
                storage.source.close()

    def share_layers(self, name: str, learner: graftrl.Learner) -> None:
        """Have every learner of one loss, in any component or stage, hold the same tensors of its own."""
        elsewhere = [learner.module, *(layer for layer in learner.modules() if isinstance(layer, graftrl.Target))]
        borrowed = {id(tensor) for layer in elsewhere for tensor in (*layer.parameters(), *layer.buffers())}
        for key, tensor in learner.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and id(tensor) not in borrowed:
                tensor.data = self._layers.setdefault(f"{name}/{key}{list(tensor.shape)}", tensor.data)

    def state_dict(self) -> dict[str, Any]:
        storages = {
            name: {kind: part.state_dict() for kind, part in storage.parts().items()}
            for name, storage in self.storages.items()
        }
        return {"storages": storages, "layers": dict(self._layers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.keep_only(state["storages"])
        for name, saved in state["storages"].items():
            storage = self.storage(name)
            for kind, part in storage.parts().items():
                part.load_state_dict(saved[kind])
            if storage.source is not None and storage.source.was_cut:
                storage.buffer.cut()
        self._layers = {key: tensor.to(self._context.device, copy=True) for key, tensor in state["layers"].items()}
