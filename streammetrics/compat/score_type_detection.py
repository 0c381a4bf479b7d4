"""The base of metrics that use the score values, and so must detect whether they are logits or probabilities."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from streammetrics.compat.score_type import check_logits_are_proved
from streammetrics.compat.signatures import SignatureCopyingMetric
from streammetrics.compat.tables import INVALID_PREDS_COUNTER_INDEX, check_invalid_counts
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.fast_paths import run_fast_paths
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.dispatch import count_single_batch
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.devices import CPU
from streammetrics.kernels.threads import make_fork_safe
from streammetrics.kernels.transaction import Transaction

MIN_OUT_OF_RANGE_SCORES_TO_SKIP = 64
SCORE_TYPE_OPTIONS = [{"scores": "logits"}, {"scores": "probabilities", "on_invalid": "skip"}]


class ScoreTypeDetectingMetric(SignatureCopyingMetric):
    """Unless `scores` is declared, updates two accumulators: one for logits, and one for probabilities.

    The second skips scores that are not probabilities, and provides the result if it has skipped none. Once it has
    skipped a quarter of the scores, it needs no updates until the next reset.
    """

    def _create_score_type_accumulators(
        self, make_accumulator: Callable[..., Accumulator[Any]], **settings: Any
    ) -> list[Accumulator[Any]]:
        score_options = [{"scores": self.scores}] if self.scores else SCORE_TYPE_OPTIONS
        return [make_accumulator(**self._get_input_options(), **settings, **options) for options in score_options]

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Accumulate a batch. After an exception nothing is counted."""
        accumulators = self._get_owned_accumulators()
        if len(accumulators) == 1 or is_dynamo_compiling():
            for accumulator in accumulators:
                accumulator.update(preds, target)
        else:
            _update_accumulator_pair(accumulators[0], accumulators[1], preds, target)
        self._increment_update_count()

    def compute(self) -> Any:
        """Return the value of all accumulated batches, over all ranks."""
        return self._compute_value(self._compute_result(self._compute_total), self.device)

    def _compute_result(self, compute: Callable[[Accumulator[Any]], Any]) -> Any:
        """Return the result of `compute` for the accumulator of the detected score type."""
        probabilities_result = compute(self.accumulators[-1])
        if len(self.accumulators) == 1 or not probabilities_result.skipped:
            return probabilities_result
        logits_result = compute(self.accumulators[0])
        if not logits_result.skipped:  # Only an unvalidated batch has invalid samples, which would distort the counts.
            inside_count = (
                probabilities_result._count_elements() if self.task == "multilabel" else probabilities_result.n
            )
            check_logits_are_proved(probabilities_result.skipped, inside_count)
        return logits_result

    def _forward_batch(self, preds: Tensor, target: Tensor) -> Any:
        value = self._score_batch(preds, target, validate=False)
        self.update(preds, target)
        return value

    def _compute_functional_value(self, preds: Tensor, target: Tensor) -> Any:
        return self._score_batch(preds, target, self.validate_args)

    @make_fork_safe
    def _score_batch(self, preds: Tensor, target: Tensor, validate: bool) -> Any:
        """If `validate`, an invalid sample on a device raises immediately. Otherwise it is skipped."""
        devices = [tensor.device for tensor in (preds, target) if isinstance(tensor, Tensor) and not tensor.is_cpu]
        if devices and not validate and (value := self._score_batch_on_device(preds, target)) is not None:
            return value

        def compute_batch(accumulator: Accumulator[Any]) -> Any:
            state = compute_batch_store(accumulator, preds, target).compute_summary()
            if validate:
                check_invalid_counts(accumulator._definition.get_invalid_counts(state))
            return accumulator._definition.compute_result(state)

        return self._compute_value(self._compute_result(compute_batch), devices[0] if devices else CPU)

    def _score_batch_on_device(self, preds: Tensor, target: Tensor) -> Tensor | None:
        """Return the batch's value without a device synchronization, or None if the metric does not support that."""
        return None

    def _compute_value(self, result: Any, device: torch.device) -> Any:
        raise NotImplementedError


def compute_batch_store(accumulator: Accumulator[Any], preds: Tensor, target: Tensor) -> Any:
    """Return a new store that holds only this batch, counted with the target encoding of `accumulator`."""
    store, batch = accumulator._definition.create_store(), Batch(preds, target)
    accumulator._local_states[0].copy_target_encoding(batch.context)
    count_single_batch(accumulator._definition.update_store, store, batch)
    return store


def _update_accumulator_pair(
    logits_accumulator: Accumulator[Any], probabilities_accumulator: Accumulator[Any], preds: Tensor, target: Tensor
) -> None:
    logits_state, probabilities_state = logits_accumulator._local_states[0], probabilities_accumulator._local_states[0]
    store: Any = probabilities_state.store
    outside_count = (store if isinstance(store, CounterBuffer) else store.header).get_host_count(
        INVALID_PREDS_COUNTER_INDEX
    )
    # Once the CPU has proved logits, skip the probabilities accumulator, unless `drop_padding` needs its row count.
    row_size = math.prod(target.shape[1:]) if outside_count and isinstance(target, Tensor) else math.inf
    is_proved = (
        outside_count >= MIN_OUT_OF_RANGE_SCORES_TO_SKIP
        and 4 * outside_count > probabilities_state.progress.row_count * row_size
    )
    if is_proved and probabilities_state.progress.shard is None:
        logits_accumulator.update(preds, target)
        return
    updates = (
        (logits_state, logits_state.fast_path, preds, target, None, None),
        (probabilities_state, probabilities_state.fast_path, preds, target, None, None),
    )
    with logits_accumulator._lock, probabilities_accumulator._lock:
        if not run_fast_paths(updates):
            _update_pair_in_transaction(logits_accumulator, probabilities_accumulator, preds, target)


@make_fork_safe
def _update_pair_in_transaction(
    logits_accumulator: Accumulator[Any], probabilities_accumulator: Accumulator[Any], preds: Tensor, target: Tensor
) -> None:
    logits_accumulator._update_local_states(Batch(preds, target), transaction := Transaction())
    probabilities_accumulator._update_local_states(Batch(preds, target), transaction)
    transaction.commit()
