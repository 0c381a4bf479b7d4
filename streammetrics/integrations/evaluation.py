"""Excludes a sampler's padding from the metrics during one evaluation loop of a framework."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.local_state import LocalState
from streammetrics.core.padding import SAMPLER_FIX, ShardLayout
from streammetrics.inputs.batch import Batch, has_rows
from streammetrics.integrations.padding_inference import CopyEvidence, LoaderBatch, count_unpadded_rows_of_view

MAX_OBSERVED_STEPS = 32  # initial steps in which copied targets are compared with the batch
UNVERIFIED_ROWS_MESSAGE = (
    "{name} may have counted rows that the sampler repeats to even out the ranks, because its rows could not be "
    "verified as the batch's rows, in order. Pass the batch's own target tensor, unconverted. Mask with ignore_index "
    'or weight. Pass a loss with reduction="none" to a Collection, beside its target. ' + SAMPLER_FIX
)


class BatchRowCounts(NamedTuple):
    """The row counts of one loader's batch. The default has no padding and an unknown size."""

    size: int = 0
    unpadded_size: int = 0
    is_last: bool = False  # of a loader that some rank pads

    @classmethod
    def from_shard(cls, shard: ShardLayout | None, batch_index: int) -> "BatchRowCounts":
        if shard is None or not shard.batch_offsets:
            return cls()
        batch_index %= len(shard.batch_offsets)  # A loader that is combined with a longer one may start again.
        is_last = batch_index == len(shard.batch_offsets) - 1
        return cls(shard.get_batch_size(batch_index), shard.get_unpadded_batch_size(batch_index), is_last)

    @property
    def is_padded(self) -> bool:
        return self.unpadded_size < self.size


class TrackedMetric:
    """The local state of one accumulator or member, and the evidence from its updates in this evaluation."""

    def __init__(self, name: str, local_state: LocalState) -> None:
        self.name, self.local_state, self.evidence = name, local_state, CopyEvidence()
        self.needs_evidence, self.may_count_padding = True, False

    def count_unpadded_rows(
        self, update: Batch, row_count: int, batches: Sequence[LoaderBatch], step: int
    ) -> int | None:
        """Return the unpadded row count, or None unless the rows of `update` provably come from one of `batches`."""
        labels = update.row_labels
        label_count = _count_rows(labels, row_count)
        if not label_count or row_count % label_count:
            return None
        with suppress(RuntimeError, TypeError):  # The batch holds a kind of tensor that cannot be compared.
            unpadded_count = count_unpadded_rows_of_view(labels, label_count, batches)
            self.needs_evidence = unpadded_count is None
            if unpadded_count is None:
                unpadded_count = self.evidence.count_unpadded_rows(labels, label_count, batches, step)
                is_complete = self.evidence.excludes_other_rows and self.evidence.excludes_other_orders
                self.needs_evidence = not (is_complete or self.evidence.is_invalidated)
            return None if unpadded_count is None else unpadded_count * (row_count // label_count)
        return None


def _count_rows(labels: Any, default: int) -> int:
    return len(labels) if has_rows(labels) else default


class Evaluation:
    """Tracks one evaluation loop. Fast paths are disabled only in the first steps and in those next to padding.

    Args:
        find_metrics: Returns (name, accumulator) pairs. It is called again before padding, to find lazily created ones.
    """

    def __init__(self, find_metrics: Callable[[], Sequence[tuple[str, Accumulator[Any]]]]) -> None:
        self._find_metrics = find_metrics
        self._metrics: dict[LocalState, TrackedMetric] = {}
        self._step = -1
        self._latest_batches: list[LoaderBatch] = []
        self._first_labels: list[LoaderBatch] = []  # of the first steps, for a target that is joined at the end
        self._track_new_metrics()

    @property
    def names(self) -> list[str]:
        return [metric.name for metric in self._metrics.values()]

    def _track_new_metrics(self) -> None:
        for path, accumulator in self._find_metrics():
            for name, local_state in _list_members(path, accumulator):
                self._metrics.setdefault(local_state, TrackedMetric(name, local_state))

    def start_step(self, batches: Sequence[tuple[Any, BatchRowCounts]], is_next_padded: bool) -> None:
        """Start a step, where `batches` has one batch from each loader.

        Some hooks see a batch before its step begins, so the step before padding is checked too.
        """
        self._step += bool(batches)
        # A rank without padding checks its last batch too, so that rank 0, whose log users read, gives the warning.
        is_near_padding = is_next_padded or any(counts.is_padded or counts.is_last for _, counts in batches)
        is_observed = self._step < MAX_OBSERVED_STEPS
        if is_near_padding or self._step == 0:
            self._track_new_metrics()
        if is_near_padding or is_observed:
            self._latest_batches = [
                LoaderBatch.from_batch(batch, counts.size, counts.unpadded_size) for batch, counts in batches
            ]
        if is_observed and len(batches) == 1:
            batch = self._latest_batches[0]
            self._first_labels.append(
                batch._replace(tensors=[tensor.clone() for tensor in batch.tensors if tensor.ndim == 1])
            )
        for metric in self._metrics.values():
            is_watched = is_near_padding or (is_observed and metric.needs_evidence)
            metric.local_state.set_padding_callback(
                partial(self._check_update, metric, is_near_padding) if is_watched else None
            )

    def _check_update(self, metric: TrackedMetric, is_near_padding: bool, update: Batch, row_count: int) -> int:
        if not row_count:
            return 0
        unpadded_count = metric.count_unpadded_rows(update, row_count, self._latest_batches, self._step)
        metric.may_count_padding |= is_near_padding and unpadded_count is None
        return row_count if unpadded_count is None else unpadded_count

    def end_last_step(self, shards: Sequence[ShardLayout | None]) -> None:
        """Check later updates, which may pass batches that the user has stored, one by one or concatenated."""
        self._track_new_metrics()
        for metric in self._metrics.values():
            metric.local_state.set_padding_callback(partial(self._check_late_update, metric, shards))

    def _check_late_update(
        self, metric: TrackedMetric, shards: Sequence[ShardLayout | None], update: Batch, row_count: int
    ) -> int:
        if update.row_labels is update.preds and update.target is None and row_count == 1:
            return 1  # one value for the epoch
        shard, labels = shards[0] if len(shards) == 1 else None, update.row_labels
        is_full_epoch = shard and self._step + 1 == len(shard.batch_offsets) > 1 and row_count % shard.row_count == 0
        if not (shard and is_full_epoch and isinstance(labels, Tensor) and labels.shape[:1] == (row_count,)):
            return self._check_update(metric, True, update, row_count)
        evidence, flatten_factor, unpadded_count = CopyEvidence(), row_count // shard.row_count, None
        batches_by_step = {
            step: batch for step, batch in enumerate(self._first_labels) if batch.tensors and flatten_factor == 1
        }
        for step, batch in (batches_by_step | {self._step: self._latest_batches[0]}).items():
            step_labels = labels[
                shard.get_batch_offset(step) * flatten_factor : shard.get_batch_offset(step + 1) * flatten_factor
            ]
            unpadded_count = evidence.count_unpadded_rows(step_labels, len(step_labels), [batch], step)
        metric.may_count_padding |= unpadded_count is None
        return row_count if unpadded_count is None else shard.unpadded_row_count * flatten_factor

    def end_evaluation(self, warn: bool) -> None:
        for metric in self._metrics.values():
            metric.local_state.set_padding_callback(None)
        for metric in self._metrics.values():
            if warn and metric.may_count_padding:
                warnings.warn(UNVERIFIED_ROWS_MESSAGE.format(name=metric.name), stacklevel=2)


def _list_members(path: str, accumulator: Accumulator[Any]) -> Iterator[tuple[str, LocalState]]:
    members = getattr(accumulator, "_members", {})
    for key, member in members.items():
        yield from _list_members(f"{path}[{key!r}]", member)
    if not members:
        yield path, accumulator._local_states[0]
