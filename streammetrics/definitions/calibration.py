"""The calibration definitions: sums of the log loss and squared error, and per-bin confidence and correct counts."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from streammetrics.core.padding import EpochProgress
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CounterStore
from streammetrics.definitions import soft_targets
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
from streammetrics.kernels.counter_view import get_body, get_header
from streammetrics.kernels.spec import INVALID_PREDS, INVALID_TARGET, CalibrationSpec, CountSpec
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.calibration import CalibrationResult

MAX_BINS = 100_000
PROBABILITY_SUM_TOLERANCE = 0.05  # for probabilities that were rounded to a few decimals


class ProbabilityDispatcher(Dispatcher):
    """Also reports class probabilities that do not sum to 1, which could understate the loss."""

    def _make_invalid_sample_error(self, batch: Batch) -> ValueError:
        class_indices = self.create_variant("make_class_index_kernel").classify_batch(
            replace(batch, context=replace(batch.context, can_raise=False))
        )
        index = tuple((class_indices.true_indices <= INVALID_TARGET).nonzero()[0].tolist())
        if self.spec.bounds and class_indices.true_indices[index] == INVALID_PREDS:
            scores, (low, high) = class_indices.scores[index].double(), self.spec.bounds
            if low <= scores.min() and scores.max() <= high:
                return ValueError(
                    f"{batch.preds_name} sums to {scores.sum():g} {batch.row_description} "
                    f"{index[0] + batch.first_row_index}, but "
                    'the probabilities of all classes sum to 1. For logits, use scores="logits". For labels that '
                    "each have their own probability, use BinaryCalibration."
                )
        return super()._make_invalid_sample_error(batch)


class CalibrationDefinition(SampleDefinition[CalibrationResult]):
    supports_fast_path = True

    def __init__(
        self,
        settings: dict[str, Any],
        spec: CountSpec,
        classes: Classes,
        ignore_policy: IgnorePolicy,
        one_hot: bool | None,
    ) -> None:
        ignore_policy.reject_on_invalid_wrong("a missing score has no probability to judge")
        self.settings = Settings(settings | make_one_hot_setting(one_hot) | ignore_policy.settings)
        self.strict, self.counter_count, self._is_declared_one_hot = ignore_policy.strict, spec.size, bool(one_hot)
        vocabularies = Vocabularies(spec, classes, ignore_policy.name)
        self.dispatcher = ProbabilityDispatcher(
            vocabularies,
            "make_calibration_kernel",
            strict=self.strict,
            reads_one_hot=one_hot,
            supports_on_invalid_wrong=False,
        )

    def create_store(self) -> CounterStore:
        return CounterStore(self.counter_count, is_floating=True)

    def update_dense_batch(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        row_count = self.dispatcher.dispatch_batch(store, batch, transaction)
        if batch.context.one_hot or self._is_declared_one_hot:
            tensors, plan = tensors_and_plan = self._class_index_dispatcher.get_or_create_plan(batch)
            if plan.layout.one_hot and tensors[1].is_floating_point() and plan.kernel:
                # The kernel has already validated the batch.
                non_raising_batch = replace(batch, context=replace(batch.context, can_raise=False))
                soft_targets.add_corrections(
                    store, self._class_index_dispatcher.classify_batch(non_raising_batch, tensors_and_plan), transaction
                )
                batch.context.fast_path = None
        return row_count

    def try_fast_update(self, store: CounterStore, batch: Batch, progress: EpochProgress) -> bool:
        may_be_soft = batch.context.one_hot or self._is_declared_one_hot
        return not may_be_soft and self.dispatcher.try_fast_update(store, batch, progress)

    @cached_property
    def _class_index_dispatcher(self) -> Dispatcher:
        return self.dispatcher.create_variant("make_class_index_kernel")

    def compute_result(self, state: State) -> CalibrationResult:
        spec, counts = self.dispatcher.spec, state[0].counts
        assert spec.calibration
        bin_sums, loss, squared_error = spec.calibration.split_body(get_body(counts))
        # With two classes both errors are equal, and scikit-learn counts one of them.
        squared_error /= 2 if spec.threshold_spec is None and spec.preds.size == 2 else 1
        return CalibrationResult(
            get_header(counts), bin_sums, loss, squared_error, binary=spec.threshold_spec is not None
        )


def _parse_calibration(scores: str, bins: int) -> CalibrationSpec:
    are_logits = checks.check_choice("scores", scores, "probabilities", "logits") == "logits"
    return CalibrationSpec(checks.check_integer("bins", bins, 1, MAX_BINS), are_logits, PROBABILITY_SUM_TOLERANCE)


def make_binary_definition(
    scores: str,
    bins: int,
    classes: ClassDeclaration | None,
    one_hot: bool | None,
    ignore_index: int | str | None,
    on_invalid: str,
) -> CalibrationDefinition:
    class_pair, calibration = make_binary_classes(classes), _parse_calibration(scores, bins)
    ignore_policy = IgnorePolicy.from_settings(ignore_index, on_invalid, class_pair)
    spec = CountSpec(
        class_pair.to_labels(ignore_policy.value),
        class_pair.to_labels(),
        threshold_spec=make_range_only_spec(scores),
        calibration=calibration,
    )
    settings = {"kind": "BinaryCalibration", "classes": class_pair.setting, "scores": scores, "bins": calibration.bins}
    return CalibrationDefinition(settings, spec, class_pair, ignore_policy, one_hot)


def make_multiclass_definition(
    classes: ClassDeclaration,
    scores: str,
    bins: int,
    class_dim: int,
    one_hot: bool | None,
    ignore_index: int | str | None,
    on_invalid: str,
) -> CalibrationDefinition:
    parsed_classes, calibration = Classes(classes, min_count=2), _parse_calibration(scores, bins)
    ignore_policy, class_dim = (
        IgnorePolicy.from_settings(ignore_index, on_invalid, parsed_classes),
        checks.check_integer("class_dim", class_dim),
    )
    target, bounds = parsed_classes.to_labels(ignore_policy.value), get_score_range(scores)
    spec = CountSpec(target, parsed_classes.to_labels(), class_dim, bounds=bounds, calibration=calibration)
    settings = {"classes": parsed_classes.setting, "scores": scores, "bins": calibration.bins, "class_dim": class_dim}
    return CalibrationDefinition(
        {"kind": "MulticlassCalibration"} | settings, spec, parsed_classes, ignore_policy, one_hot
    )
