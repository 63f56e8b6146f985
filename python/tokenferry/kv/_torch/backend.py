"""Drives one store's device through PyTorch."""

import torch

from tokenferry import _native
from tokenferry._workers import Workers
from tokenferry.errors import InvalidArgument
from tokenferry.kv._torch.copier import Copier
from tokenferry.kv._torch.link import Link
from tokenferry.kv._torch.rows import Rows


class TorchBackend:
    """A worker thread for each of the engine's movers. The engine needs them from before it is made
    until it has been closed."""

    def __init__(self, device: torch.device, movers: int) -> None:
        self.link = Link(device)
        self.native = _native.DeviceWorkers(str(device), self.link.numa_node(), movers)
        self._copiers = [Copier(self.link, queue) for queue in self.native.queues]
        self.workers = Workers("tokenferry-copier", *(copier.run for copier in self._copiers))
        self.workers.start()

    def describe(self, operation: str, layers: list[list[torch.Tensor]]) -> list[list[Rows]]:
        for index, layer in enumerate(layers):
            for tensor in layer:
                if tensor.device != self.link.device:
                    raise InvalidArgument(
                        f"{operation}: pages[{index}] must be on {self.link.device}, got"
                        f" {tensor.device}; use one store for each device"
                    )
        return [
            [Rows(operation, f"pages[{index}]", tensor) for tensor in layer]
            for index, layer in enumerate(layers)
        ]

    def close(self) -> None:
        for queue in self.native.queues:
            queue.close()
        self._copiers = []  # Their buffers go with them.
        self.workers.join(1)  # Any longer only if the device has hung.
