"""Converts a batch to kernel arguments, and to one call that launches the kernel."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton

from streammetrics.kernels.cuda import plans
from streammetrics.kernels.cuda.compiling import (
    INTEGER_PLACEHOLDER,
    CompilationError,
    LaunchEntry,
    compile_kernel,
    get_argument_type,
    get_driver,
    make_placeholder,
    make_pointer_placeholder,
    to_constexpr,
    to_constexpr_fields,
)
from streammetrics.kernels.cuda.loading import Batch, Input
from streammetrics.kernels.cuda.plans import LoadConfig, Plan
from streammetrics.kernels.cursors import Cursor
from streammetrics.kernels.devices import is_capturing
from streammetrics.kernels.portable import get_device_constant
from streammetrics.kernels.spec import BatchFastPath, BatchLayout, CountSpec, Operand, PredictionRule, Tensors
from streammetrics.kernels.threads import import_module_once
from streammetrics.kernels.transaction import Transaction

_scratch_buffers: dict[tuple[torch.device, int], torch.Tensor] = {}  # for each device and stream


class OutputConfig(NamedTuple):
    """The output configuration of a kernel's fast path."""

    device_key: int  # of the cursors that it can write to
    # Given a store and a sample count, returns a cursor with that capacity.
    reserve_cursor: Callable[[Any, int, Transaction], Cursor]
    stores_rows: bool = False
    adds_floats: bool = False
    constants: torch.Tensor | None = None  # follows the counters among the kernel's outputs


class PreparedLaunch(NamedTuple):
    """The launch state that is constant for all batches of one layout on one stream."""

    launch: Callable[..., None]  # bound to the grid and the stream; takes the kernel's arguments
    is_packed: bool
    input_fields: list[tuple[Any, ...]]  # each `Input` without its pointer
    constants: Any  # the plan, as the kernel takes it
    splits_rows: bool
    # The rest is for the fast path.
    entry: LaunchEntry
    stream: int
    plan: Plan
    load_configs: tuple[LoadConfig | None, ...]
    lookups: list[torch.Tensor | None]
    axis_count: int
    flags: int


class Launcher:
    """Launches `kernel(batch, outputs, scratch, flags, plan)` on batches of one layout.

    Each output is a 16-byte-aligned tensor, an integer or None, and must have the same type at every launch.
    """

    def __init__(self, kernel: Any, spec: CountSpec, layout: BatchLayout, flags: int) -> None:
        self._kernel, self._spec, self._layout, self._flags = kernel, spec, layout, flags
        self._shape, self._strides = _get_kernel_axes(layout)
        self._sample_count = math.prod(self._shape)
        self._load_configs = plans.select_load_configs(spec, layout, self._shape[-1], self._strides)
        self._vectorized_operands = [
            operand_index
            for operand_index, load_config in enumerate(self._load_configs)
            if load_config and load_config.vector_size > 1
        ]
        self._prepared: dict[tuple[torch.device, int, bool], PreparedLaunch] = {}
        self._fast_paths: dict[tuple[torch.device, int, bool], BatchFastPath | None] = {}
        self._driver = get_driver(kernel)

    def _make_key(self, tensors: Tensors) -> tuple[torch.device, int, bool]:
        device, address_bits = tensors[0].device, 0
        for operand_index in self._vectorized_operands:
            address_bits |= tensors[operand_index].data_ptr()  # type: ignore[union-attr]
        return device, self._driver.get_current_stream(device.index or 0), address_bits % plans.VECTOR_BYTES == 0

    def is_prepared(self, tensors: Tensors) -> bool:
        return self._make_key(tensors) in self._prepared

    def find_fast_path(
        self, tensors: Tensors, describe_outputs: Callable[[torch.device], OutputConfig]
    ) -> BatchFastPath | None:
        """Return the `BatchFastPath` for batches like `tensors` on the current stream, if a launch is prepared."""
        key = self._make_key(tensors)
        prepared, device = self._prepared.get(key), key[0]
        if (
            key not in self._fast_paths
            and prepared
            and prepared.entry.supports_fast_launch
            and is_device_current(device)
        ):
            make_fast_path = import_module_once(f"{__package__}.fast_path").make_fast_path
            self._fast_paths[key] = make_fast_path(self._layout, tensors, prepared, describe_outputs(device))
        return self._fast_paths.get(key)

    def make_call(self, tensors: Tensors, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return `(function, *arguments)`, which launches the kernel on the current stream of the tensors' device."""
        preds, target, weight, groups = tensors
        key = self._make_key(tensors)
        prepared = self._prepared.get(key)
        if prepared is None:
            prepared = self._prepared[key] = self._prepare_launch(*key, outputs)
        launch, is_packed, input_fields, plan, splits_rows = prepared[:5]
        scratch = get_scratch(*key[:2]) if splits_rows else None
        batch = (
            (preds, *input_fields[0]),
            (target, *input_fields[1]),
            None if weight is None else (weight, *input_fields[2]),
            None if groups is None else (groups, *input_fields[3]),
            self._sample_count,
        )
        arguments = batch, outputs, scratch, self._flags, plan
        return _bind_device(key[0], self._driver, (launch, arguments) if is_packed else (launch, *arguments))

    def _prepare_launch(
        self, device: torch.device, stream: int, is_aligned: bool, outputs: tuple[Any, ...]
    ) -> PreparedLaunch:
        spec, layout = self._spec, self._layout
        load_configs = tuple(
            self._load_configs
            if is_aligned
            else (load_config and plans.disable_vectorization(load_config) for load_config in self._load_configs)
        )
        lookups = [operand and self._get_lookup_table(operand, device) for operand in layout.operands]
        plan = plans.make_plan(spec, layout.rule, layout.two_columns, load_configs)
        constants, input_constants, entry = _compile_variant(
            self._kernel,
            plan,
            load_configs,
            tuple(None if lookup is None else lookup.dtype for lookup in lookups),
            get_argument_type(outputs),
            len(self._shape),
            device,
        )
        shape = tuple(self._shape)
        input_fields: list[tuple[Any, ...]] = []
        for operand, strides, lookup, operand_constants in zip(
            layout.operands, self._strides, lookups, input_constants, strict=True
        ):
            if operand is None:
                input_fields.append(())
                continue
            last_offset = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            input_fields.append(
                (
                    lookup,
                    shape,
                    strides,
                    operand.class_stride,
                    plans.compute_extent(last_offset, plan.class_count, operand.class_stride),
                    operand_constants,
                )
            )
        tile_count, partition_count = plans.compute_grid(plan, self._sample_count)
        launch = partial(entry.function, tile_count, partition_count, 1, stream, *entry.fixed_arguments)
        fast_path_fields = entry, stream, plan, load_configs, lookups, len(shape), self._flags
        return PreparedLaunch(launch, entry.is_packed, input_fields, constants, partition_count > 1, *fast_path_fields)

    def _get_lookup_table(self, operand: Operand, device: torch.device) -> torch.Tensor | None:
        labels, threshold_spec = operand.labels, self._spec.threshold_spec
        if labels and labels.values:
            return get_device_constant(labels, "lookup", labels.lookup_table, device)
        if threshold_spec and operand is self._layout.preds and self._layout.rule >= PredictionRule.THRESHOLD:
            attribute_name = "as_float64" if self._layout.uses_float64 else "as_float32"
            return get_device_constant(threshold_spec, attribute_name, getattr(threshold_spec, attribute_name), device)
        return None


def make_plain_call(kernel: Any, program_count: int, device: torch.device, *arguments: Any) -> tuple[Any, ...]:
    """Like `Launcher.make_call`, for a kernel that takes only tensors, integers, None, constants and tuples."""
    driver, device_index = get_driver(kernel), device.index or 0
    function, fixed_arguments, is_packed, *_ = compile_plain_kernel(kernel, get_argument_type(arguments), device)
    launch_arguments = (
        min(program_count, plans.MAX_PROGRAMS),
        1,
        1,
        driver.get_current_stream(device_index),
        *fixed_arguments,
    )
    return _bind_device(
        device,
        driver,
        (function, *launch_arguments, arguments) if is_packed else (function, *launch_arguments, *arguments),
    )


@cache
def compile_plain_kernel(kernel: Any, argument_types: tuple[Any, ...], device: torch.device) -> LaunchEntry:
    return compile_on_device(device, kernel, make_placeholder(argument_types, aligned=False))


def compile_on_device(device: torch.device, kernel: Any, placeholders: tuple[Any, ...]) -> LaunchEntry:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        try:
            return compile_kernel(kernel, placeholders, plans.WARP_COUNT)
        except Exception as error:
            raise CompilationError(f"Triton cannot compile {kernel}: {error!r}") from error


def _get_kernel_axes(layout: BatchLayout) -> tuple[list[int], list[Sequence[int]]]:
    """Return the merged shape and strides, normalized so that a batch of size 1 needs no separate kernel."""
    shape, strides = layout.get_merged_axes()
    if math.prod(shape) == 1:
        shape, strides = [1], [(0,) if operand and operand.class_stride else (1,) for operand in layout.operands]
    if len(shape) == 1 and layout.preds.class_stride > 1:
        shape, strides = [1, *shape], [(0, *operand_strides) for operand_strides in strides]
    return shape, strides


@cache
def _compile_variant(
    kernel: Any,
    plan: Plan,
    load_configs: tuple[LoadConfig | None, ...],
    lookup_dtypes: tuple[torch.dtype | None, ...],
    output_types: tuple[Any, ...],
    axis_count: int,
    device: torch.device,
) -> tuple[Plan, list[Any], LaunchEntry]:
    """Compile one kernel variant. It is never evicted, since a CUDA graph may reference it."""
    integer_placeholders = (INTEGER_PLACEHOLDER,) * axis_count
    input_constants = [
        load_config and to_constexpr_fields(plans.make_input_constants(load_config, plan))
        for load_config in load_configs
    ]
    inputs = [
        load_config
        and Input(
            make_pointer_placeholder(load_config.dtype, aligned=load_config.vector_size > 1),
            lookup_dtype and make_pointer_placeholder(lookup_dtype),
            shape=integer_placeholders,
            strides=integer_placeholders,
            class_stride=INTEGER_PLACEHOLDER,
            extent=INTEGER_PLACEHOLDER,
            constants=operand_constants,
        )
        for load_config, lookup_dtype, operand_constants in zip(
            load_configs, lookup_dtypes, input_constants, strict=True
        )
    ]
    batch, constants = Batch._make([*inputs, INTEGER_PLACEHOLDER]), to_constexpr(plan)
    placeholders = (
        batch,
        make_placeholder(output_types, aligned=True),
        make_pointer_placeholder(torch.float64),
        INTEGER_PLACEHOLDER,
        constants,
    )
    return constants, input_constants, compile_on_device(device, kernel, placeholders)


def get_scratch(device: torch.device, stream: int) -> torch.Tensor:
    """Return the scratch memory for split reductions.

    Launches on one stream never overlap, and each resets its arrival counters.
    """
    if is_capturing(device):  # a graph may be replayed on any stream, so it gets memory of its own
        return torch.zeros(plans.SCRATCH_WORDS, dtype=torch.float64, device=device)
    if (device, stream) not in _scratch_buffers:
        _scratch_buffers[device, stream] = torch.zeros(plans.SCRATCH_WORDS, dtype=torch.float64, device=device)
    return _scratch_buffers[device, stream]


def get_stream_handle(device: torch.device) -> int:
    return triton.runtime.driver.active.get_current_stream(device.index or 0)  # type: ignore[no-any-return]


def is_device_current(device: torch.device) -> bool:
    """Whether `device` is the current one, and its stream is not being captured."""
    if device.type != "cuda":
        return device.type == "cpu"
    return device.index == torch.cuda.current_device() and not is_capturing(device)


def _bind_device(device: torch.device, driver: Any, call: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `(function, *arguments)`, which runs `call` once with `device` current.

    It runs no Python bytecode, as `Transaction.add_operation` requires.
    """
    if (device.index or 0) == driver.get_current_device():
        return call
    stream = torch.accelerator.current_stream(device)  # Entering it also selects its device.
    calls = partial(stream.__enter__), partial(call[0], *call[1:]), partial(stream.__exit__, None, None, None)
    return deque, map(partial.__call__, calls), 0
