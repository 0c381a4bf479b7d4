"""The buffers that kernels count into, on each device that batches come from."""

from typing import Any

import numpy as np
import torch

from streammetrics.kernels.cursors import CounterCursor, get_address
from streammetrics.kernels.devices import PerStreamCache, get_current_stream, is_capturing
from streammetrics.kernels.spec import WEIGHTED_FLAG, Array
from streammetrics.kernels.transaction import Transaction


class DeviceCounters(PerStreamCache):
    """A `CounterBuffer`'s device buffers, with a cursor for each."""

    __slots__ = ("cursors", "is_captured")

    def __init__(self) -> None:
        self.tensors = {}
        self.cursors: dict[int, CounterCursor] = {}  # keyed by the `id` of the device buffer
        self.is_captured = False  # by a CUDA graph, which may be replayed on any stream

    def copy_to_host(self) -> list[Array]:
        """Copy the buffers to the host. Synchronize only their streams, or the whole device if `is_captured`."""
        for _, device, stream in self.tensors:
            if self.is_captured:
                torch.accelerator.synchronize(device)
            elif stream is not None and stream != get_current_stream(device):
                stream.synchronize()
        return [device_buffer.cpu().numpy() for device_buffer in self.tensors.values()]

    def zero_buffers(self, transaction: Transaction) -> None:
        for (_, device, stream), device_buffer in self.tensors.items():
            current_stream = get_current_stream(device)
            if self.is_captured and current_stream and not is_capturing(device):
                # Queued replays must finish before the zeroing, and later ones must start after it.
                torch.accelerator.synchronize(device)
                transaction.add_operation(device_buffer.zero_)
                transaction.add_operation(current_stream.synchronize)
            elif (
                stream and current_stream and stream != current_stream
            ):  # Orders the streams without blocking the host.
                transaction.add_operation(current_stream.wait_stream, stream)
                transaction.add_operation(device_buffer.zero_)
                transaction.add_operation(stream.wait_stream, current_stream)
            else:
                transaction.add_operation(device_buffer.zero_)


class CounterBuffer:
    """One vector of counters, stored as the sum of one buffer for each device, stream and dtype.

    Buffers are never freed, so their addresses stay valid for the lifetime of this object.
    """

    __slots__ = (
        "_floats",
        "address",
        "device_address",
        "device_counters",
        "float_address",
        "integers",
        "is_floating",
        "size",
    )

    def __init__(self, counter_count: int, is_floating: bool = False) -> None:
        """The total is float64 if `is_floating` or after a weighted batch, and otherwise int64."""
        self.size, self.is_floating = counter_count, is_floating
        self.integers = np.zeros(counter_count, np.int64)  # The OS allocates pages on first use.
        self._floats: Array | None = None
        self.float_address = 0  # until `floats` is allocated
        self.address = get_address(self.floats if is_floating else self.integers)
        self.device_counters = DeviceCounters()
        self.device_address = 0  # of the cursor of the most recently used device buffer

    @property
    def floats(self) -> Array:
        if self._floats is None:
            floats = np.zeros(self.size, np.float64)
            self._floats, self.float_address = floats, get_address(floats)
        return self._floats

    def get_cursor(self, device: torch.device, dtype: torch.dtype = torch.int64) -> CounterCursor:
        """Return the buffer's cursor for the current stream of `device`, and make it the fast paths' destination."""
        device_buffer = self.device_counters.get_or_create(
            dtype, device, lambda: torch.zeros(self.size, dtype=dtype, device=device)
        )
        cursor = self.device_counters.cursors.get(id(device_buffer)) or self.device_counters.cursors.setdefault(
            id(device_buffer), CounterCursor(device_buffer)
        )
        self.device_address = cursor.address
        self.device_counters.is_captured |= is_capturing(device)
        return cursor

    def get_device_buffer(self, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return self.get_cursor(device, dtype).counters

    def get_devices(self) -> list[torch.device]:
        return [device for _, device, _ in self.device_counters.tensors]

    def add_counts(self, counts: Array | torch.Tensor, transaction: Transaction) -> None:
        if isinstance(counts, torch.Tensor):
            transaction.add_operation(self.get_device_buffer(counts.device, counts.dtype).add_, counts)
        else:
            transaction.add_operation((self.floats if counts.dtype == np.float64 else self.integers).__iadd__, counts)

    def get_host_count(self, counter_index: int) -> float:
        """Return the CPU kernels' count at `counter_index`, without synchronizing or copying."""
        return self.integers.item(counter_index) + (0 if self._floats is None else self._floats.item(counter_index))

    def compute_total(self) -> Array:
        """Return the sum of all buffers as a new host array. It synchronizes with the devices."""
        if self._floats is None and not (
            self.device_counters.tensors or self.is_floating or self.integers[WEIGHTED_FLAG]
        ):
            return self.integers.copy()
        total: Array = self.integers if self._floats is None else self.integers + self._floats
        total = sum(self.device_counters.copy_to_host(), total) if self.device_counters.tensors else total.copy()
        return total.astype(np.float64 if self.is_floating or total[WEIGHTED_FLAG] else np.int64, copy=False)

    def get_batch_counts(self) -> Any:
        """Return the counts of a single update, as an array or a tensor on its device, without synchronizing."""
        if not self.device_counters.tensors:
            return self.integers if self._floats is None else self._floats
        first_buffer, *other_buffers = self.device_counters.tensors.values()
        return sum(other_buffers, first_buffer)

    def transfer_device_buffers(self, successor: "CounterBuffer", transaction: Transaction) -> None:
        """Zero the device buffers and share them with `successor`, since a captured CUDA graph has their addresses."""
        successor.device_counters, successor.device_address = self.device_counters, self.device_address
        self.device_counters.zero_buffers(transaction)
