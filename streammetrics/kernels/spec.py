"""Specs (what a kernel counts) and layouts (how one batch is laid out in memory).

Every back end adds to the same flat vector: `HEADER_SIZE` counters, then one body for each group.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from streammetrics.kernels.transaction import ErrorFactory, Transaction

Array: TypeAlias = npt.NDArray[Any]

PREDS, TARGET, WEIGHT, GROUP, OPERAND_COUNT = range(5)  # indices of the inputs, and their count
WORDS_PER_AXIS = 1 + OPERAND_COUNT  # a sample axis is stored as its size, then each input's stride

# Codes that replace the true class index of an excluded sample.
IGNORED = -1
INVALID_TARGET, INVALID_PREDS, INVALID_WEIGHT, INVALID_GROUP = -2, -3, -4, -5
# Codes that replace a predicted class index: the prediction is NaN or no class, or its score is out of range.
NO_ANSWER, OUT_OF_RANGE = INVALID_TARGET, INVALID_PREDS

# The header starts with one counter for each kind of invalid sample, at index `INVALID_TARGET - code`.
INVALID_COUNTER_COUNT = 4
# Its other counters are flags, which are either zero or nonzero.
WEIGHTED_FLAG = 4  # some batch had weights
CLUSTERED_FLAG = 5  # some row had several samples, such as pixels
FLOAT64_FLAG = 6  # some scores were compared in float64
OVERRUN_FLAG = 7  # more rows were received than the sampler yields
HEADER_SIZE = 8

NO_LIMIT = 2**62
MAX_CLASSES_FOR_ROW_MATRIX = 6  # up to which a matrix is at most twice as large as tp, fn and fp
ROW_SCORE_UNIT = 2**26
MIN_PROBABILITY = 2.0**-52  # The log loss clamps probabilities to this, as scikit-learn does in float64.
DISTRIBUTION_SUM_TOLERANCE = 0.02  # maximum |sum - 1| of a soft target, for rounding and low precision


class PredictionRule(enum.IntEnum):
    """How `preds` becomes a predicted class."""

    LABEL = 0
    ARGMAX = 1
    THRESHOLD = 2
    BIN = 3


@dataclass(frozen=True)
class Labels:
    """Maps the values of a label tensor to the class indices 0 to `size` - 1."""

    size: int
    first: int = 0  # the label of class index 0, if labels are consecutive integers
    values: tuple[int, ...] = ()  # otherwise, the label of each class index
    ignore: int | None = None
    min_index: int = 0  # `INVALID_GROUP` passes the negative codes of `ClassIndices` through

    @property
    def boolean_labels(self) -> tuple[int, int]:
        """The labels that False and True map to: the two classes, unless those are 0 and 1 themselves."""
        if self.size != 2 or self.values == (1, 0):
            return 0, 1
        return (self.values[0], self.values[1]) if self.values else (self.first, self.first + 1)

    @cached_property
    def ignored_index(self) -> int:
        """The class index of `ignore` if it is one of the classes, or else -1."""
        values = self.values or range(self.first, self.first + self.size)
        return values.index(self.ignore) if self.ignore is not None and self.ignore in values else -1

    @cached_property
    def lookup_table(self) -> Array:
        """The labels in ascending order, followed by the class index of each."""
        values = np.array(self.values, np.int64)
        order = np.argsort(values)
        return np.concatenate([values[order], order])


@dataclass(frozen=True)
class ThresholdSpec:
    """The valid range of scores, and each column's threshold: its minimum positive score."""

    thresholds: tuple[float, ...]
    low: float = -math.inf
    high: float = math.inf
    accepts_labels: bool = True  # integer predictions are labels, not scores
    is_exclusive: bool = False  # a score equal to the threshold is negative
    unit: str = "raw"  # or "probabilities" or "logits"; determines how two columns reduce to one score

    def _to_array(self, dtype: type) -> Array:
        with np.errstate(over="ignore"):
            limits: Array = np.array([self.low, self.high, *self.thresholds]).astype(dtype)
        if self.is_exclusive:
            limits[2:] = np.nextafter(limits[2:], dtype(np.inf))
        return limits

    @cached_property
    def as_float64(self) -> Array:
        return self._to_array(np.float64)

    @cached_property
    def as_float32(self) -> Array:
        return self._to_array(np.float32)


@dataclass(frozen=True)
class Bins:
    """A monotone map from scores to `4 * bins_per_region` bins; see `bins.compute_bin_indices`."""

    probabilities: bool
    shift: int = 0

    @property
    def bins_per_region(self) -> int:
        # One less than a power of two, so that the header fits in the same memory budget.
        return (2**16 >> self.shift) - 1


@dataclass(frozen=True)
class CalibrationSpec:
    """The float sums of a calibration metric, which replace the confusion table.

    Each bin has three: the sample count, the confidence sum and the hit count. The total log loss and squared error
    follow. A confidence of exactly 1 has an extra bin of its own.
    """

    bins: int
    logits: bool
    sum_tolerance: float = math.inf  # maximum |sum - 1| of a sample's class probabilities

    @property
    def size(self) -> int:
        return 3 * (self.bins + 1) + 2

    def split_body(self, body: Array) -> tuple[Array, float, float]:
        """Return the bins' sums with shape (3, bins + 1), the log loss and the squared error."""
        return body[:-2].reshape(-1, 3).T, float(body[-2]), float(body[-1])

    def _compute_edges(self, dtype: torch.dtype) -> Array:
        return np.append(torch.linspace(0, 1, self.bins + 1, dtype=dtype, device="cpu").numpy(), np.inf)

    @cached_property
    def as_float64(self) -> Array:
        """The lower edge of each bin, followed by infinity. The rounding matches torchmetrics."""
        return self._compute_edges(torch.float64)

    @cached_property
    def as_float32(self) -> Array:
        return self._compute_edges(torch.float32).astype(np.float32)


@dataclass(frozen=True)
class CountSpec:
    """The counting settings that are fixed when an accumulator is created.

    A body contains, in this order:
    - the table: (columns, true class, predicted class), or without `matrix` (tp/fn/fp, class);
    - for each k in `top_k`, the top-1 errors that are top-k hits, by true class and then by predicted class;
    - with `columns`, the counts of rows with and without an error;
    - `extra_counter_count` counters, which kernels do not write.
    """

    target: Labels
    preds: Labels
    class_dim: int = 1
    threshold_spec: ThresholdSpec | None = None  # None takes the arg-max over `class_dim`
    bins: Bins | None = None
    columns: int = 0  # the labels of a multilabel spec, along `class_dim`
    matrix: bool = True
    top_k: tuple[int, ...] = ()
    groups: Labels | None = None
    extra_counter_count: int = 0
    unanswered: bool = False  # a NO_ANSWER prediction is valid, and counts as an extra predicted class
    bounds: tuple[float, float] | None = None  # the valid range of class scores, where their values matter
    calibration: CalibrationSpec | None = None
    # Not supported by the CPU back end. With `columns`, the kernel also sums each row's scores in the extra counters.
    # For each formula: the factors of tp, fp and fn in the numerator, then in the denominator.
    row_factors: tuple[int, ...] = ()

    @cached_property
    def width(self) -> int:
        """How many values a prediction can have in the table."""
        return 4 * self.bins.bins_per_region if self.bins else self.preds.size + self.unanswered

    @cached_property
    def column_stride(self) -> int:
        return self.target.size * self.width

    @cached_property
    def table_size(self) -> int:
        if self.calibration:
            return self.calibration.size
        return (self.columns or 1) * (self.target.size if self.matrix else 3) * self.width

    @cached_property
    def body_size(self) -> int:
        row_counter_count = 2 if self.columns else 0
        return self.table_size + 2 * len(self.top_k) * self.width + row_counter_count + self.extra_counter_count

    @cached_property
    def size(self) -> int:
        return HEADER_SIZE + self.body_size * (self.groups.size if self.groups else 1)

    @property
    def scored_class_count(self) -> int:
        """How many classes have a score of their own: the columns, the positive class alone, or all classes."""
        return (self.columns or 1) if self.threshold_spec else self.target.size

    @cached_property
    def row_spec(self) -> CountSpec:
        """The spec of one row's body, when rows are counted separately. It omits a large matrix."""
        return replace(
            self, matrix=self.matrix and self.target.size <= MAX_CLASSES_FOR_ROW_MATRIX, extra_counter_count=0
        )


class Averaging(enum.IntEnum):
    PER_CLASS = 0
    MICRO = 1
    MACRO = 2
    WEIGHTED = 3
    INVALID_COUNT = 4  # not a score: the number of invalid samples


class LinearScore(NamedTuple):
    """A score that a kernel computes: a ratio whose two terms are linear in a class's tp, fp, fn and tn."""

    numerator: Sequence[float]
    denominator: Sequence[float]
    undefined: float  # the value where the denominator is 0
    average: Averaging
    coverage: Any  # Per class, a bit mask of when an average includes it: if it has a tp, an fp, an fn, or always.


# The role of an input's axis is the index of a sample axis, or one of these.
CLASS_AXIS, UNIT_AXIS = -1, -2


class Operand(NamedTuple):
    """The memory layout of one input tensor. Strides are in elements, and a stride of 0 broadcasts."""

    dtype: torch.dtype
    strides: tuple[int, ...]  # one for each axis of samples
    class_stride: int = 0  # stride along the classes or columns
    labels: Labels | None = None
    roles: tuple[int, ...] = ()  # of the tensor's own axes


class BatchLayout(NamedTuple):
    """Everything that a kernel needs about a batch except its addresses, so that plans can be reused."""

    rule: PredictionRule
    shape: tuple[int, ...]  # of the samples, rows first, without the class axis
    preds: Operand
    target: Operand
    weight: Operand | None
    groups: Operand | None
    one_hot: bool = False  # the target has a distribution over the classes for each sample
    two_columns: bool = False  # a binary prediction is given as the scores of both classes
    one_hot_size: tuple[int, int] = (0, 0)  # a target axis, and a size of it that a fast path must decline

    @property
    def operands(self) -> tuple[Operand, Operand, Operand | None, Operand | None]:
        return self.preds, self.target, self.weight, self.groups

    @property
    def uses_float64(self) -> bool:
        """Whether scores are compared in float64."""
        dtype = self.preds.dtype
        return dtype == torch.float64 or not dtype.is_floating_point

    @property
    def uses_float64_bins(self) -> bool:
        """Whether confidences are binned in float64. As in torchmetrics, only those of one positive class are."""
        return self.uses_float64 and self.rule is not PredictionRule.ARGMAX

    @property
    def flags(self) -> int:
        """A bit mask of the header flags that this batch sets."""
        is_float64 = self.rule >= PredictionRule.THRESHOLD and self.uses_float64
        is_clustered = math.prod(self.shape[1:]) > 1
        return (self.weight is not None) << WEIGHTED_FLAG | is_clustered << CLUSTERED_FLAG | is_float64 << FLOAT64_FLAG

    def get_stored_flags(self) -> int:
        """Return the flags of a batch whose scores are stored, and are therefore all compared later."""
        return self.flags | self.uses_float64 << FLOAT64_FLAG

    def get_row_format(self, spec: CountSpec, widest_dtype: str = "float64") -> tuple[tuple[int, str], ...]:
        """Return the row format of a stored sample: its scores, its truth or code per column, and any weights."""
        column_count, is_multiclass = spec.columns or 1, self.rule is PredictionRule.ARGMAX
        return (
            (spec.preds.size if is_multiclass else column_count, widest_dtype if self.uses_float64 else "float32"),
            (column_count, "int32" if is_multiclass else "int8"),
            (column_count if self.weight else 0, widest_dtype),
        )

    def get_merged_axes(self) -> tuple[list[int], list[Sequence[int]]]:
        """Return the sizes and operand strides of the fewest axes that visit the samples in the same order."""
        strides = [operand.strides if operand else (0,) * len(self.shape) for operand in self.operands]
        words = [word for axis in zip(self.shape, *strides, strict=True) for word in axis]
        end = WORDS_PER_AXIS * merge_axes(words, len(words))[0]
        return words[:end:WORDS_PER_AXIS], [tuple(words[word:end:WORDS_PER_AXIS]) for word in range(1, WORDS_PER_AXIS)]


def merge_axes(axes: Any, word_count: int) -> tuple[int, int]:
    """Merge `axes` in place, and return the axis count and the sample count. Numba also compiles this function."""
    sample_count, axis_count = 1, 0
    for offset in range(0, word_count, WORDS_PER_AXIS):
        size = axes[offset]
        if size > 1:
            can_merge = axis_count > 0
            for word_index in range(1, WORDS_PER_AXIS if can_merge else 0):
                can_merge &= axes[WORDS_PER_AXIS * (axis_count - 1) + word_index] == axes[offset + word_index] * size
            axis_count, sample_count = axis_count + (not can_merge), sample_count * size
            last_offset = WORDS_PER_AXIS * (axis_count - 1)
            axes[last_offset] = axes[last_offset] * size if can_merge else size
            for word_index in range(1, WORDS_PER_AXIS):
                axes[last_offset + word_index] = axes[offset + word_index]
    if axis_count == 0:  # There is one sample, which keeps the strides of its last axis.
        for word_index in range(1, WORDS_PER_AXIS):
            axes[word_index] = axes[word_count - WORDS_PER_AXIS + word_index]
        axis_count = axes[0] = 1
    return axis_count, sample_count


Tensors: TypeAlias = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]

# Adds operations to the transaction that count (preds, target, weight, groups) into a `CounterBuffer`, or append them
# to a `ChunkedRowBuffer`. With an `ErrorFactory`, one invalid sample rejects the whole batch, on the CPU only.
# Otherwise invalid samples are counted in the header.
Launch: TypeAlias = Callable[[Tensors, Any, ErrorFactory | None, Transaction], None]


class RowCountOutputs(NamedTuple):
    """The outputs of a row count kernel. It writes the table immediately, outside the transaction."""

    counter_buffer: Any  # the `CounterBuffer` for the pooled counts of all rows, or None
    # (row count, weights in the samples' shape or None, device) -> an uninitialized contiguous table with one body of
    # `spec.row_spec` per row. It is an array on the CPU and a tensor elsewhere: int64, or float64 if weighted.
    allocate_table: Callable[[int, torch.Tensor | None, torch.device], Any]
    # The same for a kernel that also writes each row's weight. (row count, is weighted, device) -> a `RowChunk` with
    # tables of bodies and of weights, and the index of the first reserved row.
    reserve_rows: Callable[[int, bool, torch.device], tuple[Any, int]] | None = None


class ClassIndices(NamedTuple):
    """Each sample's class indices, in the layout's shape with any columns last."""

    truth: torch.Tensor  # a class index, or the negative code of an excluded sample
    predicted: torch.Tensor  # undefined for an excluded sample


# Takes the tensors and `strict`. With `strict`, an invalid sample raises `InvalidBatchError`, on the CPU only.
ClassIndexKernel: TypeAlias = Callable[[Tensors, bool], ClassIndices]


DRY_RUN = -1  # as a request's store: nothing is counted
RAISE_ON_INVALID = 2  # as its `strict`: an invalid sample raises `InvalidBatchError`; True only declines the batch


class FastPath(Protocol):
    """Runs, without planning, any batch that differs from an earlier one only in its sizes.

    `run_requests` takes consecutive requests, for this fast path or any others. A request is eight arguments: the fast
    path, preds, target, weight, groups, the epoch progress to advance or 0, the store, and `strict`. The fast path,
    progress and store are addresses, or objects with an `address`. That must not be a property, since no Python code
    may run. A fast path that adds floats uses the store's `float_address`, and on a GPU its `device_address`.

    It counts all the requests and returns the last one's row count. Or it counts none and returns 0: if a fast path is
    None, an input is not a plain tensor or does not match, a store is full, or a strict request has an invalid sample.
    """

    address: int
    dense: bool  # whether it accepts only integers and dense tensors, which torch never negates lazily
    on_host: bool  # If False, a store's address points to a cursor, not to the counters.
    run_requests: Callable[..., int]


class BatchFastPath(FastPath, Protocol):
    """The fast path of a kernel that compares predictions with a target."""

    def launch_batch(
        self, tensors: Tensors, destination: Any, make_error: ErrorFactory | None, transaction: Transaction
    ) -> None:
        """A `Launch` for tensors that `get_row_count` accepts."""

    def get_row_count(self, tensors: Tensors) -> int:
        """Return the row count of a matching batch, or 0 for any other."""

    def try_fast_update(self, tensors: Tensors, store: Any, progress: Any, strict: bool) -> int:
        """Run one request, with any tensors that `get_row_count` accepts."""


class MeanMask(NamedTuple):
    """The target's properties from which the fast path of a mean detects padding."""

    target_ndim: int
    ignore_index: int
    one_hot_classes: int  # 0 for labels


# The record of an `EpochProgress`. A fast path advances the first two fields, and never exceeds the last two.
PROGRESS = np.dtype([(name, np.int64) for name in ("rows", "batches", "max_rows", "max_batches")])
