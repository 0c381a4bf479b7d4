"""Builds every kind of Triton kernel for one GPU architecture, with no GPU: `python -m tests.kernels.triton_build 90`.

It checks recompilation counts, grid sizes and vector loads. The inputs are meta tensors, so a launcher that
synchronizes with the host also fails here.
"""

import os
import re
import sys
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

import streammetrics as sm
from streammetrics.kernels import cuda
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.cuda import compiling, launching
from streammetrics.kernels.spec import BatchLayout, Bins, CountSpec, Labels, Operand, PredictionRule, ThresholdSpec
from streammetrics.kernels.transaction import Transaction

ARCHITECTURE = int(sys.argv[1])
VECTOR_LOAD_PATTERN = re.compile(r"ld\.global\S*\.(v4\.b32|v2\.b64)")


class StubDriver:
    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURE, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Launch(NamedTuple):
    kernel: Any
    program_count: int


recorded_launches = []


def record_launch(kernel, grid_x, grid_y, grid_z, *arguments):
    recorded_launches.append(Launch(kernel, grid_x * grid_y * grid_z))


def build_without_loading(kernel, placeholder_arguments, warp_count):
    compiled_kernel = compiling.build_kernel(kernel, placeholder_arguments, warp_count)
    assert (
        compiled_kernel.asm["cubin"]
        and f"sm_{ARCHITECTURE}" in compiled_kernel.asm["ptx"]
        and "__assertfail" not in compiled_kernel.asm["ptx"]
    )
    return compiling.LaunchEntry(partial(record_launch, compiled_kernel), (), False, compiled_kernel)


def record_update_launches(metric, *arguments, **keywords):
    recorded_launches.clear()
    metric.update(*arguments, **keywords)
    return list(recorded_launches)


def record_single_launch(metric, *arguments, **keywords):
    [launch] = record_update_launches(metric, *arguments, **keywords)
    return launch


def make_meta_tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_meta_labels(*shape):
    return make_meta_tensor(*shape, dtype=torch.int64)


def record_binning_launch(preds, target, is_probability):
    """Return the kernel launch of a curves accumulator in binned mode."""
    column_count = preds.shape[1] if preds.ndim == 2 else 0
    spec = CountSpec(
        Labels(2), Labels(2), threshold_spec=ThresholdSpec((0.0,)), bins=Bins(is_probability, 4), columns=column_count
    )
    strides, column_stride = preds.stride()[:1], int(column_count > 0)
    operands = Operand(preds.dtype, strides, column_stride), Operand(target.dtype, strides, column_stride, spec.target)
    launch, transaction = (
        cuda.make_count_kernel(spec, BatchLayout(PredictionRule.BIN, preds.shape[:1], *operands, None, None)),
        Transaction(),
    )
    launch((preds, target, None, None), CounterBuffer(spec.size), None, transaction)
    transaction.commit()
    return recorded_launches[-1]


def generate_count_launches(row_count):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        yield record_single_launch(
            sm.Multiclass(10), make_meta_tensor(row_count, 10, dtype=dtype), make_meta_labels(row_count)
        )
        yield record_single_launch(
            sm.Binary(), make_meta_tensor(row_count, dtype=dtype), make_meta_tensor(row_count, dtype=torch.bool)
        )
    yield record_single_launch(
        sm.Multiclass(250_000, top_k=(2, 5)),
        make_meta_tensor(row_count, 250_000, dtype=torch.bfloat16),
        make_meta_labels(row_count),
    )
    yield record_single_launch(
        sm.Multiclass(21),
        make_meta_tensor(row_count, 21, 64, 64),
        make_meta_tensor(row_count, 64, 64, dtype=torch.uint8),
        weight=make_meta_tensor(row_count),
    )
    yield record_single_launch(
        sm.Multiclass(100, class_dim=-1),
        make_meta_tensor(row_count, 9, 100, dtype=torch.float64)[:, 1:],
        make_meta_labels(row_count, 8),
    )
    boolean_weight = make_meta_tensor(row_count, dtype=torch.bool)
    yield record_single_launch(
        sm.Multiclass(3, ignore_index=None),
        make_meta_tensor(row_count, 3, dtype=torch.uint64),
        make_meta_tensor(row_count),
        weight=boolean_weight,
    )
    yield record_single_launch(
        sm.Multiclass([5, 1, 9]), make_meta_labels(row_count), make_meta_tensor(row_count, dtype=torch.uint64)
    )
    yield record_single_launch(
        sm.Binary(scores="raw", threshold=140),
        make_meta_labels(row_count),
        make_meta_labels(row_count),
        weight=make_meta_tensor(row_count, dtype=torch.bfloat16),
    )
    yield record_single_launch(
        sm.Multilabel(3, threshold=[0.1, 0.2, 0.3]),
        make_meta_tensor(row_count, 3, 8),
        make_meta_tensor(row_count, 3, 8),
    )
    yield record_single_launch(
        sm.Multilabel(1000),
        make_meta_tensor(row_count, 1000, dtype=torch.bool),
        make_meta_labels(row_count, 1000),
        weight=make_meta_tensor(row_count),
    )
    yield record_single_launch(
        sm.Grouped(sm.Multiclass(5), 1000),
        make_meta_tensor(row_count, 5),
        make_meta_labels(row_count),
        groups=make_meta_labels(row_count),
    )
    yield record_single_launch(
        sm.Grouped(sm.Multilabel(1), [7, 3]),
        make_meta_tensor(row_count, 1),
        make_meta_labels(row_count, 1),
        groups=make_meta_labels(row_count),
    )
    yield record_binning_launch(make_meta_tensor(row_count), make_meta_labels(row_count), is_probability=True)
    yield record_binning_launch(
        make_meta_tensor(row_count, 9, dtype=torch.float64), make_meta_labels(row_count, 9), is_probability=False
    )


def check_batch_sizes_share_kernels():
    first_hashes, *other_hashes = (
        [launch.kernel.hash for launch in generate_count_launches(row_count)] for row_count in (32, 7, 100, 4096)
    )
    assert all(hashes == first_hashes for hashes in other_hashes), "a new batch size must not trigger recompilation"
    return len(set(first_hashes))


def generate_other_launches(row_count):
    """Yield one launch of each kernel other than the count kernel."""
    yield record_single_launch(
        sm.MulticlassCurves(10),
        make_meta_tensor(row_count, 10, dtype=torch.bfloat16),
        make_meta_labels(row_count),
        weight=make_meta_tensor(row_count),
    )
    yield record_single_launch(sm.MultilabelCurves(3), make_meta_tensor(row_count, 3), make_meta_labels(row_count, 3))
    yield record_single_launch(
        sm.MulticlassCalibration(10, scores="logits"), make_meta_tensor(row_count, 10), make_meta_labels(row_count)
    )
    yield record_single_launch(
        sm.Mean(), make_meta_tensor(row_count, 3, dtype=torch.float16), weight=make_meta_tensor(row_count)
    )
    yield from record_update_launches(
        sm.PerCase(sm.Multiclass(21)), make_meta_tensor(row_count, 21, 8, 8), make_meta_labels(row_count, 8, 8)
    )
    yield from record_update_launches(
        sm.PerCase(sm.Spans(["O", "B-x", "I-x"])), make_meta_tensor(row_count, 9, 3), make_meta_labels(row_count, 9)
    )
    yield from record_update_launches(
        sm.Paired(sm.Multiclass(3)),
        make_meta_tensor(row_count, 3),
        make_meta_tensor(row_count, 3),
        make_meta_labels(row_count),
    )
    yield from record_update_launches(
        sm.Paired(sm.Multilabel(300)),
        make_meta_tensor(row_count, 300),
        make_meta_tensor(row_count, 300),
        make_meta_labels(row_count, 300),
    )


def check_other_accumulators_share_kernels():
    first_hashes, *other_hashes = (
        [launch.kernel.hash for launch in generate_other_launches(row_count)] for row_count in (32, 7, 4096)
    )
    assert all(hashes == first_hashes for hashes in other_hashes), "a new batch size must not trigger recompilation"


def check_sequence_lengths_share_kernels():
    sizes = [(row_count, length) for row_count in (1, 2, 16, 33) for length in (1, 2, 3, 4, 16, 17, 512)]
    class_second_metric, class_last_metric = sm.Multiclass(10), sm.Multiclass(10, class_dim=-1)
    assert (
        len(
            {
                record_single_launch(
                    class_second_metric,
                    make_meta_tensor(row_count, 10, sequence_length),
                    make_meta_labels(row_count, sequence_length),
                ).kernel.hash
                for row_count, sequence_length in sizes
            }
        )
        <= 4
    )
    shifted_batches = (
        (
            make_meta_tensor(row_count, sequence_length + 1, 10)[:, :-1],
            make_meta_labels(row_count, sequence_length + 1)[:, 1:],
        )
        for row_count, sequence_length in sizes
    )
    assert len({record_single_launch(class_last_metric, *batch).kernel.hash for batch in shifted_batches}) <= 4


def check_large_inputs_occupancy_and_vector_loads():
    for metric, preds, target in (
        (sm.Multiclass(50_257), make_meta_tensor(32, 50_257), make_meta_tensor(32, dtype=torch.uint8)),
        (sm.Multiclass(50_257), make_meta_tensor(1, 50_257, 512), make_meta_tensor(1, 512, dtype=torch.uint8)),
        (sm.Multiclass(21), make_meta_tensor(1, 21, 224, 224), make_meta_tensor(1, 224, 224, dtype=torch.uint8)),
        (sm.Multilabel(30_000), make_meta_tensor(32, 30_000), make_meta_tensor(32, 30_000, dtype=torch.uint8)),
        (sm.Binary(), make_meta_tensor(10**6 + 1), make_meta_tensor(10**6 + 1, dtype=torch.bool)),
    ):
        launch = record_single_launch(metric, preds, target)
        assert launch.program_count >= 132, preds.shape
        assert VECTOR_LOAD_PATTERN.search(launch.kernel.asm["ptx"]), preds.shape


if __name__ == "__main__":
    os.environ["STREAMMETRICS_BACKEND"] = "cuda"
    triton.runtime.driver.set_active(StubDriver())
    launching.compile_kernel = build_without_loading
    check_sequence_lengths_share_kernels()
    check_other_accumulators_share_kernels()
    check_large_inputs_occupancy_and_vector_loads()
    print(check_batch_sizes_share_kernels(), "kernels")
