"""The curve definitions, which store every score up to `max_bytes`, and a histogram above it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from streammetrics.core.padding import EpochProgress
from streammetrics.core.settings import Settings
from streammetrics.core.state import PLACEHOLDER_SNAPSHOT, SnapshotLayout, State, StoreSnapshot, merge_snapshots
from streammetrics.core.stores import Store
from streammetrics.definitions.class_scores import compute_log_probabilities, encode_one_vs_rest
from streammetrics.definitions.samples import SampleDefinition
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import ClassDeclaration, Classes
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.inputs.options import (
    IgnorePolicy,
    get_score_range,
    make_binary_classes,
    make_one_hot_setting,
    make_range_only_spec,
)
from streammetrics.inputs.vocabularies import Vocabularies
from streammetrics.kernels import convert_for_ranking
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.counter_view import Values, get_body, get_header
from streammetrics.kernels.devices import convert_dtype, to_host_array, to_tensor
from streammetrics.kernels.row_buffer import ChunkedRowBuffer, get_row_bytes
from streammetrics.kernels.spec import FLOAT64_FLAG, HEADER_SIZE, NO_LIMIT, WEIGHTED_FLAG, Bins, CountSpec, Labels
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.curves import CurvesResult, CurvesSchema

MAX_BYTES = 256 * 2**20
MAX_BIN_SHIFT = 13
MAX_BOUND_WIDTH = 0.01  # Wider bounds on AP or AUROC cause a warning.
MAX_SCORES_PER_CHUNK = 2**20  # limits the scratch memory of binning


class CurvesDefinition(SampleDefinition[CurvesResult]):
    """A snapshot has either a histogram, or tables: scores (rows, columns), truth or error codes, and weights.

    Scores are binned exactly when all rows so far would exceed `max_bytes`. That depends only on the total, so
    batching, order and sharding cannot change a result.
    """

    supports_graph_capture, supports_fast_path, counter_count = False, True, HEADER_SIZE

    def __init__(self, settings: dict[str, Any], vocabularies: Vocabularies, ignore_policy: IgnorePolicy) -> None:
        ignore_policy.reject_on_invalid_wrong("a missing score has no place on a curve")
        self.max_bytes = settings["max_bytes"] = checks.check_integer("max_bytes", settings["max_bytes"], 1)
        self.settings, self.strict = Settings(settings | ignore_policy.settings), ignore_policy.strict
        spec, scores = vocabularies.spec, settings["scores"]
        one_hot = False if spec.columns else settings.get("one_hot")
        self.dispatcher = Dispatcher(
            vocabularies,
            "make_score_append_kernel",
            strict=self.strict,
            reads_one_hot=one_hot,
            supports_on_invalid_wrong=False,
        )

        self._is_multiclass = spec.threshold_spec is None
        column_count = spec.preds.size if self._is_multiclass else spec.columns
        self._column_count, self._weight_column_count = column_count or 1, spec.columns or 1
        column_spec = CountSpec(Labels(2), Labels(2), threshold_spec=make_range_only_spec(scores), columns=column_count)
        histogram_spec = _choose_histogram_spec(column_spec, scores == "probabilities", self.max_bytes)
        self._histogram_dispatcher = Dispatcher.from_class_index_spec(histogram_spec)
        # Multiclass scores need a log-softmax first, so they are always stored as rows before binning.
        self._direct_histogram_dispatcher = (
            None
            if self._is_multiclass
            else self.dispatcher.create_variant("make_count_kernel", spec=replace(spec, bins=histogram_spec.bins))
        )
        assert histogram_spec.bins
        self._schema = CurvesSchema(
            vocabularies.columns or vocabularies.classes,
            None if spec.columns else ignore_policy.class_index,
            "log_softmax" if self._is_multiclass and scores == "logits" else scores,
            histogram_spec.bins,
            column_count,
        )

    def create_unbinned_variant(self) -> CurvesDefinition:
        """Return a definition that reads batches as this one does, but never bins its scores."""
        variant = copy.copy(self)
        variant.max_bytes = NO_LIMIT
        return variant

    def create_store(self) -> ScoreStore:
        return ScoreStore(self)

    def update_dense_batch(self, store: ScoreStore, batch: Batch, transaction: Transaction) -> int:
        if store.histogram is None or self._direct_histogram_dispatcher is None:
            return self.dispatcher.dispatch_batch(store, batch, transaction)
        row_count = self._direct_histogram_dispatcher.dispatch_batch(store.histogram, batch, transaction)
        batch.context.fast_path = None  # It would write to the store's address, and not to the histogram's.
        return row_count

    def try_fast_update(self, store: ScoreStore, batch: Batch, progress: EpochProgress) -> bool:
        if store.histogram is None or self._direct_histogram_dispatcher is None:
            return self.dispatcher.try_fast_update(store, batch, progress)
        is_counted, batch.context.fast_path = (
            self._direct_histogram_dispatcher.try_fast_update(store.histogram, batch, progress),
            None,
        )
        return is_counted

    def compute_result(self, state: State) -> CurvesResult:
        [snapshot] = state
        snapshot = snapshot if not snapshot.tables or len(snapshot.tables[0]) else snapshot.to_host()
        return CurvesResult(self._schema, get_header(snapshot.counts), get_body(snapshot.counts), snapshot.tables)

    def get_warning(self, result: CurvesResult) -> str | None:
        if result.exact:
            return None
        bound_width = max(high - low for low, high in (result.average_precision_bounds(), result.auroc_bounds()))
        message = (
            f"The scores were binned to fit max_bytes={self.max_bytes:,}, and AP or AUROC is known only "
            f"to within {bound_width:.3f}. Raise max_bytes for closer bounds."
        )
        return message if bound_width > MAX_BOUND_WIDTH else None

    def compute_max_rows(self, is_float64: bool, weighted: bool) -> int:
        row_format = (self._column_count, "float64" if is_float64 else "float32"), (self._column_count, "int8")
        return (self.max_bytes - 8 * HEADER_SIZE) // (
            get_row_bytes(row_format) + 8 * self._weight_column_count * weighted
        )

    def make_empty_tables(self) -> tuple[Values, ...]:
        return (
            np.empty((0, self._column_count), np.float32),
            np.empty((0, self._column_count), np.int8),
            np.empty((0, 0)),
        )

    def to_one_vs_rest(self, tables: Sequence[Values]) -> Sequence[Values]:
        """Convert multiclass `tables` to one column per class. They are stored unconverted, to keep updates fast."""
        scores, truth, weight = tables
        if truth.shape[1] == scores.shape[1]:
            return tables
        if self._schema.scores == "log_softmax":
            log_probs = compute_log_probabilities(to_tensor(scores))
            scores = log_probs if isinstance(scores, torch.Tensor) else log_probs.numpy()
        return scores, encode_one_vs_rest(truth, self._column_count), weight

    def create_histogram(self) -> CounterBuffer:
        return CounterBuffer(self._histogram_dispatcher.spec.size)

    def bin_scores_into_histogram(
        self, histogram: CounterBuffer, tables: Sequence[Values], transaction: Transaction
    ) -> None:
        chunk_rows = max(1, MAX_SCORES_PER_CHUNK // self._column_count)
        for start in range(0, len(tables[0]), chunk_rows):
            scores, truth, weight = self.to_one_vs_rest([table[start : start + chunk_rows] for table in tables])
            # Invalid samples are already counted in the header, so here they are only excluded.
            self._histogram_dispatcher.dispatch_batch(
                histogram, Batch(scores, truth.clip(-1, 1), weight if weight.shape[1] else None), transaction
            )

    def convert_to_layout(self, snapshot: StoreSnapshot, layout: SnapshotLayout) -> StoreSnapshot:
        if not snapshot.tables:
            return snapshot
        is_float64, weighted = layout.has_flag(FLOAT64_FLAG), layout.has_flag(WEIGHTED_FLAG)
        if layout.counter_count > HEADER_SIZE or layout.row_count > self.compute_max_rows(is_float64, weighted):
            self.bin_scores_into_histogram(
                histogram := self.create_histogram(), snapshot.tables, transaction := Transaction()
            )
            transaction.commit()
            counts: Values = histogram.compute_total().astype(layout.dtype, copy=False)
            get_header(counts)[:] = snapshot.counts
            return StoreSnapshot(counts, (), self.convert_to_layout)
        scores, truth, weight = snapshot.tables
        if weighted and not weight.shape[1]:
            shape = len(scores), self._weight_column_count
            weight = scores.new_ones(shape) if isinstance(scores, torch.Tensor) else np.ones(shape)
        scores = convert_dtype(scores, "float64" if is_float64 else "float32")
        return StoreSnapshot(snapshot.counts, (scores, truth, convert_dtype(weight, "float64")), self.convert_to_layout)


class ScoreStore(ChunkedRowBuffer, Store):
    """Stores rows of scores, and a histogram of them once they exceed `max_bytes`."""

    PRESERVES_ORDER = False

    def __init__(self, definition: CurvesDefinition) -> None:
        super().__init__(definition.max_bytes)
        self._definition = definition
        self.histogram: CounterBuffer | None = None

    def handle_new_chunk(self, transaction: Transaction) -> None:
        transaction.add_post_commit_hook(self._bin_rows_if_needed)

    def _bin_rows_if_needed(self) -> None:
        row_formats = {chunk.row_format for chunk in self.chunks if chunk.used_row_count}
        is_float64, weighted = (
            any(row_format[0][1] == "float64" for row_format in row_formats),
            any(row_format[2][0] for row_format in row_formats),
        )
        if self.histogram is not None or self.row_count > self._definition.compute_max_rows(is_float64, weighted):
            self.bin_stored_rows()

    def bin_stored_rows(self) -> None:
        transaction, histogram = Transaction(), self.histogram or self._definition.create_histogram()
        for tables in self.iterate_tables():
            self._definition.bin_scores_into_histogram(histogram, tables, transaction)
            if histogram is not self.histogram:  # A new histogram is not visible yet, so commit to free scratch memory.
                transaction.commit()
                transaction = Transaction()
        transaction.add_assignment(self, "histogram", histogram)
        self.drop_rows(transaction)
        transaction.commit()

    def take_snapshot(self) -> State:
        return self._build_state(to_host_array)

    def compute_summary(self) -> State:
        return self._build_state(convert_for_ranking)

    def _build_state(self, convert_table: Callable[[Values], Values]) -> State:
        definition = self._definition
        # A single chunk is not copied, because stored rows are never overwritten.
        chunks = [
            tuple(map(convert_table, definition.to_one_vs_rest(tables))) for tables in self.iterate_joined_tables()
        ] or [definition.make_empty_tables()]
        header = self.header.compute_total()  # This synchronizes the streams that wrote the rows.
        snapshots = [
            StoreSnapshot(0 * header if index else header, tables, definition.convert_to_layout)
            for index, tables in enumerate(chunks)
        ]
        return [
            merge_snapshots(
                snapshots if self.histogram is None else [*snapshots, StoreSnapshot(self.histogram.compute_total())]
            )
        ]

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        snapshot = next(snapshots, PLACEHOLDER_SNAPSHOT)
        if snapshot.tables and not snapshot.is_placeholder:
            self.header.add_counts(snapshot.counts, transaction)
            self.append_rows(snapshot.tables, transaction)
        elif not snapshot.is_placeholder:
            transaction.add_assignment(
                self, "histogram", histogram := self.histogram or self._definition.create_histogram()
            )
            histogram.add_counts(snapshot.counts, transaction)
        transaction.add_post_commit_hook(self._bin_rows_if_needed)

    def create_empty(self, transaction: Transaction) -> ScoreStore:
        return self.prepare_successor(ScoreStore(self._definition))

    def get_devices(self) -> list[torch.device]:
        return self.header.get_devices() + (self.histogram.get_devices() if self.histogram else [])


class OrderedScoreStore(ScoreStore):
    """Stores rows in arrival order, to align them with another store's. `max_bytes` limits only its preallocation."""

    PRESERVES_ORDER = True

    def __init__(self, unbinned_definition: CurvesDefinition, max_bytes: int) -> None:
        super().__init__(unbinned_definition)
        self.max_bytes = max_bytes

    def handle_new_chunk(self, transaction: Transaction) -> None:
        """The scores are never binned."""

    def compute_summary(self) -> State:
        return self.take_snapshot()  # Rows are aligned on the host.

    def create_empty(self, transaction: Transaction) -> OrderedScoreStore:
        return self.prepare_successor(type(self)(self._definition, self.max_bytes))


def _choose_histogram_spec(spec: CountSpec, are_probabilities: bool, max_bytes: int) -> CountSpec:
    for shift in range(MAX_BIN_SHIFT + 1):
        spec = replace(spec, bins=Bins(are_probabilities, shift))
        if 8 * spec.size <= max_bytes:
            checks.check_state_size(spec.size, "Lower max_bytes.")
            return spec
    raise ValueError(f"max_bytes is {max_bytes:,}, but these classes need {8 * spec.size:,} or more.")


def make_binary_definition(
    scores: str,
    max_bytes: int,
    classes: ClassDeclaration | None,
    one_hot: bool | None,
    ignore_index: int | str | None,
    on_invalid: str,
) -> CurvesDefinition:
    class_pair = make_binary_classes(classes)
    ignore_policy = IgnorePolicy.from_settings(ignore_index, on_invalid, class_pair)
    spec = CountSpec(
        class_pair.to_labels(ignore_policy.value), class_pair.to_labels(), threshold_spec=make_range_only_spec(scores)
    )
    settings = {"kind": "BinaryCurves", "classes": class_pair.setting, "scores": scores, "max_bytes": max_bytes}
    return CurvesDefinition(
        settings | make_one_hot_setting(one_hot), Vocabularies(spec, class_pair, ignore_policy.name), ignore_policy
    )


def make_multiclass_definition(
    classes: ClassDeclaration,
    scores: str,
    max_bytes: int,
    class_dim: int,
    one_hot: bool | None,
    ignore_index: int | str | None,
    on_invalid: str,
) -> CurvesDefinition:
    parsed_classes = Classes(classes, min_count=2)
    ignore_policy, class_dim = (
        IgnorePolicy.from_settings(ignore_index, on_invalid, parsed_classes),
        checks.check_integer("class_dim", class_dim),
    )
    spec = CountSpec(
        parsed_classes.to_labels(ignore_policy.value),
        parsed_classes.to_labels(),
        class_dim,
        bounds=get_score_range(scores),
    )
    settings = {"classes": parsed_classes.setting, "scores": scores, "max_bytes": max_bytes, "class_dim": class_dim}
    settings = {"kind": "MulticlassCurves"} | settings | make_one_hot_setting(one_hot)
    return CurvesDefinition(settings, Vocabularies(spec, parsed_classes, ignore_policy.name), ignore_policy)


def make_multilabel_definition(
    classes: ClassDeclaration, scores: str, max_bytes: int, class_dim: int, ignore_index: int | None, on_invalid: str
) -> CurvesDefinition:
    parsed_classes, class_pair = Classes(classes, min_count=1), make_binary_classes(None)
    ignore_policy, class_dim = (
        IgnorePolicy.from_settings(ignore_index, on_invalid, class_pair),
        checks.check_integer("class_dim", class_dim),
    )
    spec = CountSpec(
        class_pair.to_labels(ignore_policy.value),
        class_pair.to_labels(),
        class_dim,
        make_range_only_spec(scores),
        columns=len(parsed_classes),
    )
    settings = {"classes": parsed_classes.setting, "scores": scores, "max_bytes": max_bytes, "class_dim": class_dim}
    return CurvesDefinition(
        {"kind": "MultilabelCurves"} | settings, Vocabularies(spec, class_pair, columns=parsed_classes), ignore_policy
    )
