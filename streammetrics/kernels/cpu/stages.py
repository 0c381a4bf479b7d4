"""Selects the Numba stages for a batch layout."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from streammetrics.kernels.cpu import calibration, count_stages, readers
from streammetrics.kernels.cpu.records import CONFIDENCES, GROUPS, PREDICTED, RANKS, STORED_SCORES, TRUTH, WEIGHTS
from streammetrics.kernels.cursors import get_address
from streammetrics.kernels.native.intrinsics import compile_stage
from streammetrics.kernels.spec import (
    DISTRIBUTION_SUM_TOLERANCE,
    GROUP,
    IGNORED,
    INVALID_GROUP,
    INVALID_TARGET,
    PREDS,
    TARGET,
    WEIGHT,
    Array,
    BatchLayout,
    CountSpec,
    Labels,
    PredictionRule,
    ThresholdSpec,
)

Stage = tuple[Any, ...]  # a factory, and its options
Reader = dict[str, int]  # the fields of a READER

MAX_CACHED_VALUES = 2**15  # This many values stay in the CPU cache for stages that reread the same rows.


@lru_cache(maxsize=16)  # shares one copy among batch sizes
def _tile_thresholds(threshold_spec: ThresholdSpec, is_float64: bool, row_count: int) -> Array:
    limits = threshold_spec.as_float64 if is_float64 else threshold_spec.as_float32
    return np.concatenate([limits[:2], np.tile(limits[2:], row_count)])


class Stages:
    """The stages for one layout. `strides` has each input's stride along the axis that is split into tiles."""

    def __init__(self, spec: CountSpec, layout: BatchLayout, strides: list[int]) -> None:
        self.spec, self.layout, self.strides = spec, layout, strides
        self.constants: list[Array] = []  # Compiled code holds only their addresses.
        self.column_count, self.class_count = spec.columns or 1, spec.preds.size
        self.tile_size = max(readers.TILE_SIZE // self.column_count, min(32, 2**16 // self.column_count), 1)
        if layout.one_hot or spec.bounds or (spec.top_k and layout.preds.class_stride == 1):
            self.tile_size = max(1, min(self.tile_size, MAX_CACHED_VALUES // self.class_count))

    def keep_alive(self, array: Array) -> int:
        self.constants.append(array)
        return get_address(array)

    def make_validating_readers(self) -> list[Reader]:
        """Return the readers that compute each sample's class indices and detect invalid samples."""
        layout = self.layout
        stage_readers = [*self._make_truth_readers(), *self._make_prediction_readers()]
        if layout.weight:
            stage_readers.append(
                self._make_contiguous_reader(
                    WEIGHT, WEIGHTS, (readers.make_weight_stage, self._get_dtype(WEIGHT)), output_item_bytes=8
                )
            )
        if layout.groups and layout.groups.labels:
            stage_readers.append(self._make_label_reader(GROUP, GROUPS, layout.groups.labels, values_per_sample=1))
        return stage_readers

    def make_rank_reader(self) -> Reader:
        return self._make_strided_reader(
            PREDS, RANKS, (readers.make_rank_stage, self._get_dtype(PREDS), self.layout.preds.class_stride == 1)
        )

    def make_stored_score_reader(self) -> Reader:
        width, stored_dtype = self.layout.get_row_format(self.spec)[0]
        stage = readers.make_score_store_stage, self._get_dtype(PREDS), stored_dtype
        return self._make_contiguous_reader(
            PREDS, STORED_SCORES, stage, values_per_sample=width, output_item_bytes=np.dtype(stored_dtype).itemsize
        )

    def make_calibration_reader(self) -> Reader:
        """Return the reader that computes each sample's confidence, log loss and squared error."""
        spec, layout = self.spec, self.layout
        assert spec.calibration
        compute_dtype = "float64" if layout.uses_float64 else "float32"
        options = self._get_dtype(PREDS), compute_dtype, spec.calibration.logits
        if spec.threshold_spec:
            return self._make_contiguous_reader(
                PREDS, CONFIDENCES, (calibration.make_binary_calibration_stage, *options), output_item_bytes=8
            )
        vectorize_rows = (
            layout.preds.class_stride == 1 and self.class_count >= calibration.MIN_CLASSES_TO_VECTORIZE_ROWS
        )
        stage = calibration.make_multiclass_calibration_stage, *options, vectorize_rows, self.strides[PREDS] == 1
        return self._make_strided_reader(PREDS, CONFIDENCES, stage) | {"out_size": 8}

    def select_count_stage(self) -> Stage:
        spec, is_weighted, is_grouped = self.spec, self.layout.weight is not None, self.layout.groups is not None
        is_plain_binary = (
            spec.target.size == spec.width == 2 and spec.matrix and not (is_weighted or is_grouped or spec.top_k)
        )
        if spec.columns:
            return (
                (count_stages.make_packed_count_stage,)
                if is_plain_binary
                else (count_stages.make_multilabel_count_stage, is_weighted, is_grouped)
            )
        if is_plain_binary:
            return (count_stages.make_binary_count_stage,)
        if spec.matrix and not is_weighted and not spec.top_k:
            return count_stages.make_matrix_count_stage, is_grouped
        return count_stages.make_general_count_stage, is_weighted, is_grouped, spec.matrix, bool(spec.top_k)

    def _make_truth_readers(self) -> list[Reader]:
        labels = self.spec.target
        if not self.layout.one_hot:
            return [self._make_label_reader(TARGET, TRUTH, self.layout.target.labels or labels, self.column_count)]
        dtype = self._get_dtype(TARGET)
        if self._is_planar(TARGET):
            check_reader = self._make_strided_reader(
                TARGET, TRUTH, (readers.make_planar_check_stage, dtype, True, 0, math.inf, DISTRIBUTION_SUM_TOLERANCE)
            )
        else:
            check_reader = self._make_contiguous_reader(
                TARGET, TRUTH, (readers.make_distribution_check_stage, dtype), values_per_sample=self.class_count
            )
        return [
            self._make_argmax_reader(TARGET, TRUTH),
            check_reader | _get_ignore_fields(labels) | {"first": labels.ignored_index},
        ]

    def _make_prediction_readers(self) -> list[Reader]:
        spec, layout, dtype = self.spec, self.layout, self._get_dtype(PREDS)
        if layout.preds.labels:
            return [self._make_label_reader(PREDS, PREDICTED, layout.preds.labels, self.column_count)]
        if spec.threshold_spec is None:
            stage_readers = [self._make_argmax_reader(PREDS, PREDICTED)]
            if spec.bounds and math.isfinite(spec.bounds[0]):
                sum_tolerance = spec.calibration.sum_tolerance if spec.calibration else math.inf
                range_options = *spec.bounds, sum_tolerance
                if self._is_planar(PREDS):
                    stage_readers.append(
                        self._make_strided_reader(
                            PREDS, PREDICTED, (readers.make_planar_check_stage, dtype, False, *range_options)
                        )
                    )
                else:
                    stage_readers.append(
                        self._make_contiguous_reader(
                            PREDS, PREDICTED, (readers.make_bounds_check_stage, dtype, *range_options), self.class_count
                        )
                    )
            return stage_readers
        compare_dtype, limits = (
            ("float64", spec.threshold_spec.as_float64)
            if layout.uses_float64
            else ("float32", spec.threshold_spec.as_float32)
        )
        if spec.bins:
            reader = self._make_contiguous_reader(
                PREDS, PREDICTED, (readers.make_bin_stage, dtype, compare_dtype, spec.bins.probabilities)
            )
            reader |= {"size": spec.bins.bins_per_region, "first": spec.bins.shift}
        else:
            is_single_threshold = len(spec.threshold_spec.thresholds) == 1
            reader = self._make_contiguous_reader(
                PREDS, PREDICTED, (readers.make_threshold_stage, dtype, compare_dtype, is_single_threshold)
            )
            limits = (
                limits
                if is_single_threshold
                else _tile_thresholds(spec.threshold_spec, layout.uses_float64, self.tile_size)
            )  # One call reads many rows.
        return [reader | {"constants": self.keep_alive(limits)}]

    def _make_label_reader(self, operand: int, slot: int, labels: Labels, values_per_sample: int) -> Reader:
        dtype = self._get_dtype(operand)
        is_small_dtype = dtype in {"bool", "int8", "uint8", "int16", "uint16"} and not labels.values
        compute_dtype = "int32" if is_small_dtype and abs(labels.first) + abs(labels.ignore or 0) < 2**30 else "int64"
        reader = self._make_contiguous_reader(
            operand, slot, (readers.make_label_stage, dtype, bool(labels.values), compute_dtype), values_per_sample
        )
        reader |= {"size": labels.size, "first": labels.first, "min_index": labels.min_index} | _get_ignore_fields(
            labels
        )
        return reader | {"constants": self.keep_alive(labels.lookup_table) if labels.values else 0}

    def _make_argmax_reader(self, operand: int, slot: int) -> Reader:
        dtype, lane_count = self._get_dtype(operand), min(32, 1 << ((self.class_count - 1).bit_length() - 1))
        if self._get_class_stride(operand) == 1:
            return self._make_strided_reader(
                operand, slot, (readers.make_row_argmax_stage, dtype, lane_count, self.class_count <= 2 * lane_count)
            )
        return self._make_strided_reader(
            operand, slot, (readers.make_planar_argmax_stage, dtype, self.strides[operand] == 1)
        )

    def _make_strided_reader(self, operand: int, slot: int, stage: Stage) -> Reader:
        """Return a reader whose stage follows the input's strides itself, and outputs one value per sample."""
        reader = {"function": compile_stage(*stage).address, "operand": operand, "slot": slot, "size": self.class_count}
        return reader | {
            "stride": self.strides[operand],
            "step": self._get_class_stride(operand),
            "per_sample": 1,
            "out_size": 4,
        }

    def _make_contiguous_reader(
        self, operand: int, slot: int, stage: Stage, values_per_sample: int = 0, output_item_bytes: int = 4
    ) -> Reader:
        """Return a reader whose stage needs contiguous values, with a gather stage if the input is strided."""
        values_per_sample = values_per_sample or self.column_count
        reader = self._make_strided_reader(operand, slot, stage) | {
            "per_sample": values_per_sample,
            "out_size": output_item_bytes,
        }
        operand_layout = self.layout.operands[operand]
        assert operand_layout
        if operand == PREDS and self.layout.two_columns and self.spec.threshold_spec:
            threshold_spec, has_scores = self.spec.threshold_spec, self.layout.rule is not PredictionRule.LABEL
            source_dtype = str(operand_layout.dtype).removeprefix("torch.")
            bounds = (threshold_spec.low, threshold_spec.high) if has_scores else (-math.inf, math.inf)
            gather_stage = (
                readers.make_positive_gather_stage,
                source_dtype,
                self._get_dtype(PREDS),
                has_scores and threshold_spec.unit == "logits",
                *bounds,
            )
            return reader | {"gather": compile_stage(*gather_stage).address}
        has_adjacent_rows = reader["stride"] == values_per_sample or math.prod(self.layout.shape) == 1
        if has_adjacent_rows and (reader["step"] == 1 or values_per_sample == 1):
            return reader
        return reader | {
            "gather": compile_stage(readers.make_gather_stage, f"int{8 * operand_layout.dtype.itemsize}").address
        }

    def _is_planar(self, operand: int) -> bool:
        """Return whether each class has a plane in which consecutive samples are contiguous."""
        return self.strides[operand] == 1 and self._get_class_stride(operand) != 1

    def _get_class_stride(self, operand: int) -> int:
        operand_layout = self.layout.operands[operand]
        return operand_layout.class_stride if operand_layout else 0

    def _get_dtype(self, operand: int) -> str:
        """Return the dtype of the values that a stage receives, after any gather stage."""
        layout, operand_layout = self.layout, self.layout.operands[operand]
        assert operand_layout
        if operand == PREDS and layout.two_columns:
            return "int64" if layout.rule is PredictionRule.LABEL else "float64" if layout.uses_float64 else "float32"
        return str(operand_layout.dtype).removeprefix("torch.")


def _get_ignore_fields(labels: Labels) -> Reader:
    if labels.ignore is not None:
        return {"ignore": labels.ignore, "ignored_code": IGNORED}
    # Use a label that is invalid anyway as a sentinel, so that one loop handles both cases.
    return {"ignore": min(labels.values or [labels.first]) + INVALID_GROUP - 1, "ignored_code": INVALID_TARGET}
