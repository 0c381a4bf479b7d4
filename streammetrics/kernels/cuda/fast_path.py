"""The fast path of a Triton kernel that reads batches: compiled code matches a batch, and launches the kernel."""

from collections.abc import Callable
from typing import Any

from streammetrics.kernels.cuda import plans
from streammetrics.kernels.cuda.fast_launch import (
    PARAMETER_BYTES,
    can_launch,
    describe_kernel,
    has_capacity,
    launch_kernel,
    reserve_counters,
)
from streammetrics.kernels.cuda.launching import (
    OutputConfig,
    PreparedLaunch,
    get_scratch,
    get_stream_handle,
    is_device_current,
)
from streammetrics.kernels.cursors import CURSOR, get_address
from streammetrics.kernels.native.entry import ADDRESS, DEVICE_ADDRESS, REQUEST
from streammetrics.kernels.native.intrinsics import (
    Code,
    allocate_stack,
    compile_stage,
    register_jitable,
    to_pointer,
    to_record,
)
from streammetrics.kernels.native.matching import (
    AXES_BYTES,
    BATCH_FIELDS,
    OPERANDS_BYTES,
    MatchingFastPath,
    advance_cursor,
    is_layout_supported,
    match_batch,
    update_flags,
)
from streammetrics.kernels.native.records import DONE, make_record_dtype, make_records
from streammetrics.kernels.spec import DRY_RUN, OPERAND_COUNT, WORDS_PER_AXIS, Array, BatchLayout, Tensors
from streammetrics.kernels.transaction import ErrorFactory, Transaction

# Above this size, a batch is replanned if its layout may allow wider loads than the template's.
MAX_BYTES_WITHOUT_REPLANNING = 2**22
# The `Plan` fields for `compute_grid`.
GRID_FIELDS = ("tile_rows", "class_count", "step_count", "can_split", "local_counter_count", "min_program_samples")
TEMPLATE = make_record_dtype(
    *BATCH_FIELDS,
    *GRID_FIELDS,
    "kernel",
    "kernel_axis_count",
    "load_configs",  # the address of a LOAD_CONFIG record for each input
    "layout_class",  # of the first batch
    "device_key",  # that the store's cursor must have
    "stores_rows",
    "has_groups",
    "constants",  # the address of an extra output, or 0
    "scratch",
    "flags",
    "output_address",  # If nonzero, the address of the store's counters is written here instead of launching.
)
# The assumptions of one input's compiled loads. Its strides must be multiples of `divisor` elements.
LOAD_CONFIG = make_record_dtype(
    "item_bytes",
    "lookup",
    "alignment",
    "divisor",
    "vectorizes_classes",
    "vectorizes_samples",
    "has_classes",
    "is_dense",
    "is_large",
)
LOAD_CONFIG_BYTES = LOAD_CONFIG.itemsize

compute_grid = register_jitable(plans.compute_grid)
compute_extent = register_jitable(plans.compute_extent)


def make_batch_launcher() -> Code:
    def run_request(request_address: int, is_dry_run: int) -> Any:
        """Match one request and launch its kernel, with the parameters in the order of `Launcher.make_call`."""
        request = to_record(request_address, REQUEST)
        template, parameters_address = to_record(request.template, TEMPLATE), allocate_stack(PARAMETER_BYTES)
        axes, parameters = to_pointer(allocate_stack(AXES_BYTES), "int64"), to_pointer(parameters_address, "int64")
        data_addresses, class_strides = (
            to_pointer(allocate_stack(OPERANDS_BYTES), "int64"),
            to_pointer(allocate_stack(OPERANDS_BYTES), "int64"),
        )
        row_count, sample_count, axis_count = match_batch(request_address, axes, data_addresses, class_strides)
        if not row_count or axis_count > template.kernel_axis_count or not can_launch(template.kernel):
            return 0

        index, ndim, layout_class, byte_count = 0, template.kernel_axis_count, 1, 0
        for operand_index in range(OPERAND_COUNT):
            load_config, class_stride = (
                to_record(template.load_configs + operand_index * LOAD_CONFIG_BYTES, LOAD_CONFIG),
                class_strides[operand_index],
            )
            if not load_config.item_bytes:
                continue
            parameters[index], parameters[index + 1] = data_addresses[operand_index], load_config.lookup
            shape_offset = index + 1 + (load_config.lookup != 0)
            strides_offset, outer_strides, last_offset, has_unit_stride = shape_offset + ndim, 0, 0, class_stride == 1
            for axis in range(ndim):  # Leading axes that the batch lacks have length 1.
                offset = WORDS_PER_AXIS * (axis - ndim + axis_count)
                size = parameters[shape_offset + axis] = axes[offset] if offset >= 0 else 1
                stride = parameters[strides_offset + axis] = (
                    axes[offset + 1 + operand_index] // load_config.item_bytes if offset >= 0 else 0
                )
                outer_strides, last_offset = (
                    outer_strides | stride * (axis < ndim - 1),
                    last_offset + (size - 1) * stride,
                )
                has_unit_stride |= stride == 1
            index = strides_offset + ndim + 2
            parameters[index - 2], parameters[index - 1] = (
                class_stride,
                compute_extent(last_offset, template.class_count, class_stride),
            )

            length, stride = parameters[strides_offset - 1], parameters[index - 3]
            stride_bits = outer_strides | (class_stride if class_stride != 1 else 0) | (stride if stride != 1 else 0)
            stride_bits |= length if stride == 1 and (load_config.has_classes or ndim > 1) else 0
            if data_addresses[operand_index] % load_config.alignment or (load_config.is_dense and not has_unit_stride):
                return 0
            if load_config.vectorizes_classes and (class_stride != 1 or (outer_strides | stride) % load_config.divisor):
                return 0
            if load_config.vectorizes_samples and (
                stride != 1 or class_stride == 1 or stride_bits % load_config.divisor
            ):
                return 0
            if load_config.is_large:
                is_aligned = (
                    data_addresses[operand_index] | stride_bits * load_config.item_bytes
                ) % plans.VECTOR_BYTES == 0
                layout_class = 8 * layout_class + 4 * is_aligned + 2 * (class_stride == 1) + (stride == 1)
                byte_count += (
                    sample_count * load_config.item_bytes * (template.class_count if load_config.has_classes else 1)
                )
        template.layout_class = template.layout_class or layout_class
        if layout_class != template.layout_class and byte_count > MAX_BYTES_WITHOUT_REPLANNING:
            return 0

        cursor = to_record(request.destination, CURSOR)
        if not has_capacity(request.destination, template.device_key, sample_count if template.stores_rows else 1):
            return 0
        if (
            template.stores_rows
            and request.destination != DRY_RUN
            and (cursor.group_indices or cursor.batch_ends)
            and sample_count > row_count
        ):
            return 0  # A queue supports only one sample per row.
        if is_dry_run:
            return row_count
        if template.output_address:
            to_pointer(template.output_address, "int64")[0] = reserve_counters(request.destination)
            return row_count

        parameters[index], index = sample_count, index + 1
        if template.stores_rows:
            for table_address in (
                cursor.device_header,
                cursor.scores,
                cursor.truth,
                cursor.weights,
                cursor.group_indices * template.has_groups,
            ):
                parameters[index], index = table_address, index + (table_address != 0)
            parameters[index], index = (advance_cursor(request.destination, sample_count), index + 1)
        else:
            parameters[index], parameters[index + 1] = (reserve_counters(request.destination), template.constants)
            index += 1 + (template.constants != 0)
        parameters[index], parameters[index + 1] = (
            template.scratch,
            update_flags(template.flags, row_count, sample_count),
        )
        tile_count, partition_count = compute_grid(template, sample_count)
        status = launch_kernel(template.kernel, tile_count, partition_count, parameters_address, index + 2)
        return row_count if status == DONE else -status

    return run_request


class KernelFastPath(MatchingFastPath):
    """The `BatchFastPath` of one compiled kernel on one stream. A request's store is a cursor, or has one."""

    on_host = False
    guard_scoring: Callable[..., Any] | None = None  # `GuardedBackend.run` for a `FusedStep` on this fast path

    def __init__(
        self, layout: BatchLayout, tensors: Tensors, prepared: PreparedLaunch, outputs: OutputConfig, kernel: Array
    ):
        super().__init__(layout, tensors)
        self._prepared, self._outputs, self.device = prepared, outputs, tensors[0].device
        load_records = [_describe_loads(prepared, layout, operand_index) for operand_index in range(OPERAND_COUNT)]
        is_float = [tensor is not None and tensor.is_floating_point() for tensor in tensors]
        self.dense = [bool(fields.get("is_dense")) for fields in load_records] == is_float
        fields = self._batch_fields | {name: int(getattr(prepared.plan, name)) for name in GRID_FIELDS}
        fields |= {
            "function": compile_stage(make_batch_launcher).address,
            "store_attribute": ADDRESS if outputs.stores_rows else DEVICE_ADDRESS,
            "kernel": self._keep_alive(kernel),
            "kernel_axis_count": prepared.axis_count,
            "load_configs": self._keep_alive(make_records(LOAD_CONFIG, *load_records)),
            "device_key": outputs.device_key,
            "stores_rows": outputs.stores_rows,
            "has_groups": layout.groups is not None,
            "constants": 0 if outputs.constants is None else outputs.constants.data_ptr(),
            "scratch": get_scratch(self.device, prepared.stream).data_ptr() if prepared.plan.can_split else 0,
            "flags": prepared.flags,
        }
        self._template = make_records(TEMPLATE, fields)
        self.address = get_address(self._template)

    def is_current(self) -> bool:
        """Whether its device and stream are the current ones, outside graph capture."""
        return is_device_current(self.device) and get_stream_handle(self.device) == self._prepared.stream

    def copy_with_output_address(self, output_address: int) -> Array:
        """Return a template that writes the counters' address to `output_address` instead of launching."""
        template = self._template.copy()
        template.view(TEMPLATE)["output_address"] = output_address
        return template

    def launch_batch(
        self, tensors: Tensors, destination: Any, explain_error: ErrorFactory | None, transaction: Transaction
    ) -> None:
        cursor = self._outputs.reserve_cursor(destination, self._count_samples(tensors), transaction)
        transaction.keep_alive(destination, cursor)
        transaction.add_operation(self.run_requests, self, *tensors, 0, cursor.address, False)


def _describe_loads(prepared: PreparedLaunch, layout: BatchLayout, operand_index: int) -> dict[str, int]:
    load_config, lookup, operand, preds_config = (
        prepared.load_configs[operand_index],
        prepared.lookups[operand_index],
        layout.operands[operand_index],
        prepared.load_configs[0],
    )
    if not (load_config and operand and preds_config):
        return {}
    return {
        "item_bytes": load_config.dtype.itemsize,
        "lookup": 0 if lookup is None else lookup.data_ptr(),
        "alignment": plans.VECTOR_BYTES if load_config.vector_size > 1 else 1,
        "divisor": load_config.vector_size - load_config.max_misalignment,
        "vectorizes_classes": load_config.adjacent_classes,
        "vectorizes_samples": load_config.vector_size > 1 and not load_config.adjacent_classes,
        "has_classes": load_config.has_classes,
        # DLPack omits torch's negative bit, which only non-dense float tensors can have.
        "is_dense": load_config.dtype.is_floating_point and 1 in (operand.class_stride, *operand.strides),
        "is_large": load_config.has_classes or not preds_config.adjacent_classes,
    }


def make_fast_path(
    layout: BatchLayout, tensors: Tensors, prepared: PreparedLaunch, outputs: OutputConfig
) -> KernelFastPath | None:
    kernel = describe_kernel(prepared.entry, tensors[0], prepared.stream, outputs.adds_floats)
    if kernel is None or not is_layout_supported(layout):
        return None
    fast_path = KernelFastPath(layout, tensors, prepared, outputs, kernel)
    return fast_path if fast_path.get_row_count(tensors) else None
