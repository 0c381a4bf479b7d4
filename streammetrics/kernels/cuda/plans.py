"""Partitions a batch into tiles, and assigns the tiles to programs.

A `Plan` holds all compile-time constants of a kernel. It does not depend on batch sizes, so batches of varying size
reuse a few kernels. Nothing is autotuned, since autotuning would count a batch several times.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from streammetrics.kernels.spec import BatchLayout, CountSpec, Labels, PredictionRule

MULTIPROCESSOR_COUNT = 132  # as on an H100; GPUs with fewer lose no performance
MAX_PROGRAMS = 8 * MULTIPROCESSOR_COUNT
WARP_COUNT, THREAD_COUNT = 4, 128  # in each program
VECTOR_BYTES = 16  # the widest load of one thread
SCORES_PER_TILE = 2048  # scores per tile; halved if each has its own target, to avoid register spills
MAX_TILE_BYTES = 30_000  # of all inputs together, so that 4 MB give each multiprocessor a tile

# Limits on the counters that a program accumulates locally and flushes once. Floats cannot use `tl.histogram`.
MAX_LOCAL_COUNTERS, MAX_LOCAL_FLOAT_COUNTERS = 1024, 128
BYTES_PER_LOCAL_COUNTER = 256  # the minimum input that amortizes flushing one local counter

# Scratch memory of split reductions: an arrival counter per tile, then `SCRATCH_FIELD_COUNT` values per row.
ARRIVAL_COUNTER_COUNT, SCRATCH_FIELD_COUNT, SCRATCH_WORDS = MAX_PROGRAMS, 5, 2**18
MIN_CLASSES_PER_PARTITION = 256  # with fewer, the reduction overhead is large relative to the loads


class LoadConfig(NamedTuple):
    """How one input is loaded."""

    dtype: torch.dtype
    labels: Labels | None
    has_classes: bool  # or columns
    adjacent_classes: bool  # a sample's classes are contiguous
    vector_size: int  # elements in one load: along adjacent classes, or else along the samples
    max_misalignment: int  # the maximum offset of a row's first class within a vector


class InputConstants(NamedTuple):
    """The compile-time constants of one input: its `LoadConfig` and its `Labels`, as plain values."""

    adjacent_classes: bool
    vector_size: int
    max_misalignment: int
    class_count: int
    first_label: int
    min_class_index: int
    has_ignore_index: bool
    ignore_index: int
    ignored_class_index: int


class Plan(NamedTuple):
    """The constants of a kernel."""

    # Classification
    rule: int
    class_count: int  # the scores or columns of a sample, or 1
    one_hot: bool
    two_columns: bool
    logits: bool
    weighted: bool
    grouped: bool
    unanswered: bool
    has_single_threshold: bool
    probabilities: bool
    bin_shift: int
    bounded: bool  # whether class scores must be in [min_score, max_score]
    min_score: float
    max_score: float
    confidence_bins: int  # this and the next are for calibration
    sum_tolerance: float
    # Counter layout: see `CountSpec`
    width: int
    matrix: bool
    row_matrix: bool  # like `matrix`, for per-row counts
    table_size: int
    body_size: int
    top_k: tuple[int, ...]
    row_factors: tuple[int, ...]
    # A tile is `tile_rows` samples by `tile_columns` classes, and `step_count` steps cover all classes.
    tile_rows: int
    tile_columns: int
    step_count: int
    can_split: bool  # whether several programs may partition the steps of one tile
    partitions_per_load: int  # partial results that the last of those programs loads at a time
    # The local counters are all counters, each group's diagonal, the columns' matrices, or the calibration bins.
    local_counter_count: int
    is_fully_local: bool
    min_program_samples: int  # samples per program that amortize flushing the local counters


def select_load_configs(
    spec: CountSpec, layout: BatchLayout, last_axis_size: int, strides: Sequence[Sequence[int]]
) -> list[LoadConfig | None]:
    """Return the widest loads that aligned inputs allow. `last_axis_size` refers to the axes of `strides`."""
    class_count = _get_class_count(spec, layout.rule, layout.two_columns or layout.one_hot)
    is_multilabel = bool(spec.columns)
    preds_have_classes = is_multilabel or layout.two_columns or layout.rule is PredictionRule.ARGMAX
    class_axis_flags = preds_have_classes, is_multilabel or layout.one_hot, is_multilabel, False
    # Vectorize along the samples for all inputs or none; otherwise each size remainder would compile a new kernel. It
    # gains little when the predictions are contiguous rows of scores.
    vectorizes_samples = not (preds_have_classes and layout.preds.class_stride <= 1)
    load_configs: list[LoadConfig | None] = []
    for operand, operand_strides, has_classes in zip(layout.operands, strides, class_axis_flags, strict=True):
        if operand is None:
            load_configs.append(None)
            continue
        vector_size, max_misalignment = VECTOR_BYTES // operand.dtype.itemsize, 0
        is_adjacent = has_classes and operand.class_stride == 1
        if is_adjacent and layout.rule is not PredictionRule.ARGMAX:  # each column must stay in one lane
            vector_size = math.gcd(vector_size, class_count, *operand_strides)
        elif is_adjacent:
            max_misalignment = vector_size - math.gcd(vector_size, class_count, *operand_strides)
        elif operand_strides[-1] != 1:
            vector_size = 1
        elif has_classes or len(operand_strides) > 1:
            vectorizes_samples &= (
                math.gcd(vector_size, last_axis_size, operand.class_stride, *operand_strides[:-1]) == vector_size
            )
        load_configs.append(
            LoadConfig(operand.dtype, operand.labels, has_classes, is_adjacent, vector_size, max_misalignment)
        )
    if vectorizes_samples:
        return load_configs
    return [
        config and (config if config.adjacent_classes else disable_vectorization(config)) for config in load_configs
    ]


def disable_vectorization(load_config: LoadConfig) -> LoadConfig:
    """Return `load_config` without vectorization, which is valid for any alignment."""
    return LoadConfig(
        load_config.dtype, load_config.labels, load_config.has_classes, load_config.adjacent_classes, 1, 0
    )


def make_input_constants(load_config: LoadConfig, plan: Plan) -> InputConstants:
    labels = load_config.labels or Labels(0)
    vector_size = min(load_config.vector_size, plan.tile_columns if load_config.adjacent_classes else plan.tile_rows)
    ignore_fields = labels.ignore is not None, labels.ignore or 0, labels.ignored_index
    return InputConstants(
        load_config.adjacent_classes,
        vector_size,
        load_config.max_misalignment,
        labels.size,
        labels.first,
        labels.min_index,
        *ignore_fields,
    )


@lru_cache(maxsize=256)
def make_plan(
    spec: CountSpec, rule: PredictionRule, two_columns: bool, load_configs: tuple[LoadConfig | None, ...]
) -> Plan:
    preds, target, weight, groups = load_configs
    assert preds and target
    one_hot = target.has_classes and not spec.columns
    class_count = _get_class_count(spec, rule, two_columns or one_hot)
    padded_class_count = class_count + max(preds.max_misalignment, target.max_misalignment)
    inputs = [config for config in load_configs if config]
    tile_rows, tile_columns = _select_tile_shape(
        SCORES_PER_TILE // 2 if target.has_classes else SCORES_PER_TILE, padded_class_count, inputs
    )
    step_count, row_bytes = math.ceil(padded_class_count / tile_columns), _compute_row_bytes(inputs, class_count)
    adds_floats = bool(weight or spec.calibration)
    counter_count, is_fully_local = _select_local_counters(spec, tile_rows, step_count, adds_floats)
    # A histogram has a bin for each lane.
    local_counter_count = counter_count and max(_round_up_to_power_of_two(counter_count), 1 if adds_floats else 32)
    if adds_floats and local_counter_count and not spec.columns:  # a samples x counters mask in registers
        tile_rows = min(tile_rows, 2 * SCORES_PER_TILE // local_counter_count)
    min_score, max_score = spec.bounds or (-math.inf, math.inf)
    return Plan(
        rule=int(rule),
        class_count=class_count,
        one_hot=one_hot,
        two_columns=two_columns,
        logits=spec.calibration.logits
        if spec.calibration
        else bool(spec.threshold_spec and spec.threshold_spec.unit == "logits"),
        weighted=weight is not None,
        grouped=groups is not None,
        unanswered=spec.unanswered,
        has_single_threshold=spec.threshold_spec is None or len(spec.threshold_spec.thresholds) == 1,
        probabilities=bool(spec.bins and spec.bins.probabilities),
        bin_shift=spec.bins.shift if spec.bins else 0,
        bounded=math.isfinite(min_score),
        min_score=min_score,
        max_score=max_score,
        confidence_bins=spec.calibration.bins if spec.calibration else 0,
        sum_tolerance=spec.calibration.sum_tolerance if spec.calibration else 0.0,
        width=spec.width,
        matrix=spec.matrix,
        row_matrix=spec.row_spec.matrix,
        table_size=spec.table_size,
        body_size=spec.body_size,
        top_k=spec.top_k,
        row_factors=spec.row_factors,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        step_count=step_count,
        can_split=step_count > 1 and tile_rows * row_bytes > MAX_TILE_BYTES,
        partitions_per_load=min(tile_columns, 256),
        local_counter_count=local_counter_count,
        is_fully_local=is_fully_local,
        min_program_samples=max(BYTES_PER_LOCAL_COUNTER * counter_count // row_bytes, 1),
    )


def compute_grid(plan: Plan, sample_count: int) -> tuple[int, int]:
    """Return the number of programs along the tiles, and the number of partitions of each row."""
    tile_count = math.ceil(sample_count / plan.tile_rows)
    if plan.can_split:
        max_programs = min(
            MAX_PROGRAMS, (SCRATCH_WORDS - ARRIVAL_COUNTER_COUNT) // (SCRATCH_FIELD_COUNT * plan.tile_rows)
        )
        useful_partitions = max(
            plan.class_count // MIN_CLASSES_PER_PARTITION, math.ceil(MULTIPROCESSOR_COUNT / tile_count)
        )
        partition_count = min(plan.step_count, max_programs // tile_count, useful_partitions)
        if partition_count > 1:
            return tile_count, partition_count
    wave_count = sample_count // (MULTIPROCESSOR_COUNT * plan.min_program_samples)
    program_count = max(wave_count, 1) * MULTIPROCESSOR_COUNT if plan.local_counter_count else tile_count
    return min(program_count, tile_count, MAX_PROGRAMS), 1


def compute_extent(last_offset: int, class_count: int, class_stride: int) -> int:
    """Return an input's extent in elements, given `last_offset`, the offset of its last sample."""
    return last_offset + (class_count - 1) * class_stride + 1


def _get_class_count(spec: CountSpec, rule: PredictionRule, has_class_axis: bool) -> int:
    """`has_class_axis` means that an input has one entry per class, even if `rule` is not ARGMAX."""
    return spec.preds.size if rule is PredictionRule.ARGMAX or has_class_axis else spec.columns or 1


def _select_tile_shape(element_count: int, class_count: int, inputs: list[LoadConfig]) -> tuple[int, int]:
    """Return a tile's row count and column count, chosen so that loads are coalesced."""
    max_columns = _round_up_to_power_of_two(class_count)
    class_input = next((config for config in inputs if config.has_classes), None)
    if class_input is None:
        tile_rows, tile_columns = (
            max(element_count // 2, THREAD_COUNT * max(config.vector_size for config in inputs)),
            1,
        )
    elif class_input.adjacent_classes:
        tile_columns = min(max_columns, element_count)
        tile_rows = element_count // tile_columns
    else:  # the most rows that need no split, but at least whole cache lines per class
        tile_rows = 512
        while tile_rows > 64 and tile_rows * _compute_row_bytes(inputs, class_count) > MAX_TILE_BYTES:
            tile_rows //= 2
        tile_columns = min(max_columns, element_count // tile_rows)
    while tile_rows * _compute_row_bytes(inputs, tile_columns) > MAX_TILE_BYTES:
        tile_rows, tile_columns = (tile_rows // 2, tile_columns) if tile_rows > 1 else (tile_rows, tile_columns // 2)
    return tile_rows, tile_columns


def _compute_row_bytes(inputs: list[LoadConfig], class_count: int) -> int:
    return sum(config.dtype.itemsize * (class_count if config.has_classes else 1) for config in inputs)


def _select_local_counters(spec: CountSpec, tile_rows: int, step_count: int, adds_floats: bool) -> tuple[int, bool]:
    """Return the number of program-local counters, and whether they cover all counters."""
    if spec.columns:
        return (spec.table_size if spec.width == 2 and step_count == 1 and not spec.groups else 0), False
    if spec.bins or tile_rows < 32:  # few samples of a tile would share a counter
        return 0, False
    max_counters = MAX_LOCAL_FLOAT_COUNTERS if adds_floats else MAX_LOCAL_COUNTERS
    if spec.calibration:
        return (spec.calibration.bins + 1 if spec.calibration.bins < max_counters else 0), False
    if spec.size <= max_counters:
        return spec.size, True
    diagonal_size = spec.width * (spec.groups.size if spec.groups else 1)
    return (diagonal_size if diagonal_size <= max_counters else 0), False


def _round_up_to_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()
