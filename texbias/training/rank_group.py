"""The collective operations among the processes that train one run: gloo on the host, and NCCL on GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CONNECT_TIMEOUT = timedelta(seconds=120)
# A rank waits while rank 0 evaluates. The driver's own timeout ends a run that hangs.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


class RankLeftError(Exception):
    """Another rank has stopped the run, raised an exception or lost its connection."""


class RankGroup:
    """Before each operation, the hosts agree that all ranks take part. That does not wait for a device.

    So a rank can leave at any step, and a GPU never waits for an operation that another did not enqueue.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, address: str, device: torch.device) -> None:
        """Wait for all `size` ranks. gloo listens on `address` only."""
        self.rank, self.size = rank, size
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], _CONNECT_TIMEOUT
        self._backends = {"cpu": gloo(dist.PrefixStore("cpu", store), rank, size, options)}
        if device.type == "cuda":
            nccl: Any = dist.ProcessGroupNCCL
            self._backends["cuda"] = nccl(dist.PrefixStore("cuda", store), rank, size, nccl.Options())

    @contextmanager
    def participate(self) -> Iterator[None]:
        """Enclose a run. The first rank to exit makes the others' next operation raise `RankLeftError`."""
        try:
            yield
        except RankLeftError:
            raise
        except Exception:
            self._leave()
            raise
        self._leave()

    def sum_in_place(self, tensor: Tensor) -> Tensor:
        if self._all_reduce(torch.zeros(1)).item():
            raise RankLeftError("Another rank has left the run.")
        return self._all_reduce(tensor)

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Return the `content` of rank 0. The other ranks pass none."""
        buffer = torch.zeros(int(self.sum_in_place(torch.tensor([len(content)]))), dtype=torch.uint8)
        buffer.numpy().data[: len(content)] = content
        return self.sum_in_place(buffer).numpy().tobytes()

    def _leave(self) -> None:
        with suppress(RankLeftError):
            self._all_reduce(torch.ones(1))

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        options = dist.AllreduceOptions()
        if tensor.is_cpu:
            options.timeout = _COLLECTIVE_TIMEOUT
        try:
            self._backends[tensor.device.type].allreduce([tensor], options).wait()
        except RuntimeError as error:
            raise RankLeftError(f"Rank {self.rank} cannot reach the other ranks: {error}") from error
        return tensor
