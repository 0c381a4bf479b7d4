"""Devices and streams, and values that may be arrays or tensors."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from streammetrics.kernels.spec import Array

CPU = torch.device("cpu")
ALLOCATION_MESSAGE = (
    "it allocates device memory. Run one similar update before the capture, and then call reset(). "
    "A compat metric's forward() allocates on every call"
)


def get_widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def get_summation_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU if `device` has no float64, since float32 sums lose precision."""
    return device if get_widest_float(device) == torch.float64 else CPU


def to_tensor(values: Any) -> torch.Tensor:
    """Convert `values` to a tensor. Unlike `torch.convert_to_tensor`, never move them to torch's default device."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.asarray(values))


def to_array(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_host_array(values: Any) -> Array:
    """Return `values` as an array. For a device tensor, this synchronizes with the device."""
    return to_array(values.cpu()) if isinstance(values, torch.Tensor) else values


def get_device(values: Any) -> torch.device:
    return values.device if isinstance(values, torch.Tensor) else CPU


def convert_dtype(values: Any, dtype_name: str) -> Any:
    """Convert an array or tensor to `dtype_name`, without a copy if it already has that dtype."""
    return (
        values.to(getattr(torch, dtype_name))
        if isinstance(values, torch.Tensor)
        else values.astype(dtype_name, copy=False)
    )


def concatenate_rows(tables: Sequence[Any]) -> Any:
    """Return an array if all `tables` are arrays, or else a tensor, on an accelerator if any table is on one."""
    if not (devices := [table.device for table in tables if isinstance(table, torch.Tensor)]):
        return np.concatenate(tables)
    device = next((device for device in devices if device != CPU), CPU)
    nonempty_tables = [upload_tensor(to_tensor(table), device) for table in tables if len(table)]
    return (
        torch.cat(nonempty_tables) if len(nonempty_tables) > 1 else nonempty_tables[0] if nonempty_tables else tables[0]
    )


@cache
def _has_streams(device: torch.device) -> bool:
    if device.type in {"cpu", "meta"} or not torch.accelerator.is_available():
        return False
    return device.type == getattr(torch.accelerator.current_accelerator(), "type", None)


def get_current_stream(device: torch.device) -> torch.Stream | None:
    """Return the current stream of `device`, or None if it has no streams, as on the CPU or XLA."""
    return torch.accelerator.current_stream(device) if device is not CPU and _has_streams(device) else None


@contextmanager
def use_stream(stream: torch.Stream | None) -> Iterator[None]:
    """Make `stream` current. In torch 2.6, streams are not context managers."""
    if stream is None or stream == get_current_stream(stream.device):
        yield
        return
    with torch.get_device_module(stream.device).device(stream.device):
        previous_stream = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous_stream)


def is_capturing(device: torch.device) -> bool:
    """Return whether the current stream of `device` is being captured. Torch reports only on the current device."""
    if device.type != "cuda":
        return False
    if device.index in (None, torch.cuda.current_device()):
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def check_not_capturing(device: torch.device, reason: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"This update cannot be captured in a CUDA graph: {reason}.")


def upload_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device` without synchronizing."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        check_not_capturing(device, f"an input is on the CPU, but {device} is expected. Move it to the GPU first")
        # Stage a pinned copy, because the caller may overwrite `tensor` before the transfer runs.
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    if tensor.dtype == torch.float64:
        tensor = tensor.to(get_widest_float(device))
    return tensor.to(device)


class PerStreamCache:
    """A cache of device tensors, each created on the stream that uses it, so that streams never synchronize."""

    __slots__ = ("tensors",)

    def __init__(self) -> None:
        self.tensors: dict[tuple[Hashable, torch.device, torch.Stream | None], torch.Tensor] = {}

    def get_or_create(
        self, name: Hashable, device: torch.device, make_tensor: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        stream = get_current_stream(device)
        tensor = self.tensors.get((name, device, stream))
        if tensor is not None:
            return tensor
        if is_capturing(device):  # a tensor created during capture would be reinitialized at every replay
            for key, tensor in self.tensors.items():
                if key[:2] == (name, device):
                    return tensor
        check_not_capturing(device, ALLOCATION_MESSAGE)
        with torch.inference_mode(False):  # an inference tensor could not be updated outside that mode
            tensor = self.tensors[name, device, stream] = make_tensor()
        return tensor
