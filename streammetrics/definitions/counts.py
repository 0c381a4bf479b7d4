"""The definition of the three classifiers: counts of true against predicted classes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CounterStore
from streammetrics.definitions import per_sample as row_scores
from streammetrics.definitions.samples import SampleDefinition
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import ClassDeclaration, Classes
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.inputs.options import IgnorePolicy, make_binary_classes, make_one_hot_setting, make_threshold_spec
from streammetrics.inputs.vocabularies import Vocabularies
from streammetrics.kernels.counter_view import get_body, get_header
from streammetrics.kernels.spec import Array, CountSpec
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.classification import BinaryResult, MultilabelResult, Result, Schema
from streammetrics.results.per_sample import COUNTER_COUNT as PER_SAMPLE_COUNTER_COUNT

R = TypeVar("R", bound=Result, covariant=True)

MAX_CLASSES_FOR_MATRIX = 256


class ClassifierDefinition(SampleDefinition[R]):
    def __init__(self, settings: dict[str, Any], dispatcher: Dispatcher, schema: Schema, result_type: type[R]) -> None:
        self.settings, self.strict = Settings(settings), settings["on_invalid"] != "skip"
        self.dispatcher, self.schema, self.result_type = dispatcher, schema, result_type
        spec, self._row_score_dispatcher = dispatcher.spec, None
        if schema.per_sample and spec.columns and not spec.groups:
            factors = tuple(row_scores.FORMULA_COEFFICIENTS.astype(int).ravel().tolist())
            self._row_score_dispatcher = dispatcher.create_variant(spec=replace(spec, row_factors=factors))
        self.counter_count, self.supports_fast_path = (
            spec.size,
            not schema.per_sample or self._row_score_dispatcher is not None,
        )
        self.fast_path_dispatcher = self._row_score_dispatcher or dispatcher

    @cached_property
    def class_index_dispatcher(self) -> Dispatcher:
        return self.dispatcher.create_variant("make_class_index_kernel")

    def create_store(self) -> CounterStore:
        return CounterStore(self.counter_count)

    def update_dense_batch(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        if not self.schema.per_sample:
            return self.dispatcher.dispatch_batch(store, batch, transaction)
        if self._row_score_dispatcher and row_scores.is_fused(batch, self.dispatcher.spec):
            return self._row_score_dispatcher.dispatch_batch(store, batch, transaction)
        row_scores.accumulate_row_scores(
            store, self.class_index_dispatcher.classify_batch(batch), self.schema.ignored, transaction
        )
        row_count = self.dispatcher.dispatch_batch(store, batch, transaction)
        batch.context.fast_path = None  # The fast path would not score the rows.
        return row_count

    def compute_result(self, state: State) -> R:
        return self.make_result(state[0].counts)

    def make_result(self, counts: Array) -> R:
        return self.result_type(self.schema, get_header(counts), get_body(counts))


def _make_definition(
    settings: dict[str, Any],
    vocabularies: Vocabularies,
    result_type: type[R],
    ignore_policy: IgnorePolicy,
    per_sample: bool,
    one_hot: bool | None,
    resize: str | None = None,
) -> ClassifierDefinition[R]:
    """Build the definition, with the settings that all three classifiers share."""
    extra_counter_count = PER_SAMPLE_COUNTER_COUNT if checks.check_choice("per_sample", per_sample, False, True) else 0
    spec = replace(
        vocabularies.spec,
        extra_counter_count=extra_counter_count,
        unanswered=ignore_policy.settings["on_invalid"] == "wrong",
    )
    hint = "Leave out confusion_matrix=True." if settings.get("confusion_matrix") else "Use fewer classes."
    checks.check_state_size(spec.size, hint)
    if checks.check_choice("resize", resize, None, "bilinear"):
        if spec.top_k:
            raise ValueError("resize keeps only each pixel's best class. Omit top_k, or call interpolate yourself.")
        # Resized predictions have the target's shape, so nothing could prove that the target is one-hot.
        settings, one_hot = settings | {"resize": resize}, bool(one_hot)
    vocabularies = replace(vocabularies, spec=spec, resizes_scores=bool(resize))
    dispatcher = Dispatcher(vocabularies, strict=ignore_policy.strict, reads_one_hot=one_hot)
    columns = vocabularies.columns
    schema = Schema(columns or vocabularies.classes, spec, None if columns else ignore_policy.class_index, per_sample)
    return ClassifierDefinition(
        settings | {"per_sample": per_sample} | ignore_policy.settings, dispatcher, schema, result_type
    )


def make_binary_definition(
    threshold: float | None,
    scores: str,
    classes: ClassDeclaration | None,
    one_hot: bool | None,
    per_sample: bool,
    ignore_index: int | str | None,
    on_invalid: str,
    resize: str | None = None,
) -> ClassifierDefinition[BinaryResult]:
    class_pair = make_binary_classes(classes)
    ignore_policy, (threshold_setting, threshold_spec) = (
        IgnorePolicy.from_settings(ignore_index, on_invalid, class_pair),
        make_threshold_spec(threshold, scores, None),
    )
    vocabularies = Vocabularies(
        CountSpec(class_pair.to_labels(ignore_policy.value), class_pair.to_labels(), threshold_spec=threshold_spec),
        class_pair,
        ignore_policy.name,
    )
    settings = {"kind": "Binary", "threshold": threshold_setting, "scores": scores, "classes": class_pair.setting}
    return _make_definition(
        settings | make_one_hot_setting(one_hot), vocabularies, BinaryResult, ignore_policy, per_sample, one_hot, resize
    )


def iterate_top_k(top_k: Any, class_count: int) -> Iterator[int]:
    """Yield each validated value of `top_k`, which is one integer or several."""
    for k in top_k if isinstance(top_k, Iterable) and getattr(top_k, "ndim", 1) != 0 else [top_k]:
        yield checks.check_integer("top_k", k, 1, class_count)


def _parse_top_k(top_k: Any, class_count: int) -> tuple[int, ...]:
    """Return the sorted values above 1. Each needs two counters per class, so the size is checked per value."""
    values: set[int] = set()
    for k in iterate_top_k(top_k, class_count):
        values.add(k)
        checks.check_state_size(2 * class_count * (len(values) - (1 in values)), "Use fewer values of top_k.")
    return tuple(sorted(values - {1}))


def make_multiclass_definition(
    classes: ClassDeclaration,
    top_k: int | Iterable[int],
    class_dim: int,
    confusion_matrix: bool | None,
    one_hot: bool | None,
    per_sample: bool,
    ignore_index: int | str | None,
    on_invalid: str,
    resize: str | None = None,
) -> ClassifierDefinition[Result]:
    parsed_classes = Classes(classes, min_count=2)
    ignore_policy, class_dim = (
        IgnorePolicy.from_settings(ignore_index, on_invalid, parsed_classes),
        checks.check_integer("class_dim", class_dim),
    )
    top_k_values = _parse_top_k(top_k, len(parsed_classes))
    checks.check_choice("confusion_matrix", confusion_matrix, None, True, False)
    keeps_matrix = len(parsed_classes) <= MAX_CLASSES_FOR_MATRIX if confusion_matrix is None else confusion_matrix
    spec = CountSpec(
        parsed_classes.to_labels(ignore_policy.value),
        parsed_classes.to_labels(),
        class_dim,
        matrix=keeps_matrix,
        top_k=top_k_values,
    )
    settings = {
        "kind": "Multiclass",
        "classes": parsed_classes.setting,
        "top_k": list(top_k_values),
        "class_dim": class_dim,
        "confusion_matrix": keeps_matrix,
        **make_one_hot_setting(one_hot),
    }
    return _make_definition(
        settings,
        Vocabularies(spec, parsed_classes, ignore_policy.name),
        Result,
        ignore_policy,
        per_sample,
        one_hot,
        resize,
    )


def make_multilabel_definition(
    classes: ClassDeclaration,
    threshold: Any,
    scores: str,
    class_dim: int,
    per_sample: bool,
    ignore_index: int | None,
    on_invalid: str,
) -> ClassifierDefinition[MultilabelResult]:
    parsed_classes, class_pair = Classes(classes, min_count=1), make_binary_classes(None)
    ignore_policy, (threshold_setting, threshold_spec) = (
        IgnorePolicy.from_settings(ignore_index, on_invalid, class_pair),
        make_threshold_spec(threshold, scores, parsed_classes),
    )
    class_dim = checks.check_integer("class_dim", class_dim)
    spec = CountSpec(
        class_pair.to_labels(ignore_policy.value),
        class_pair.to_labels(),
        class_dim,
        threshold_spec,
        columns=len(parsed_classes),
    )
    settings = {
        "kind": "Multilabel",
        "classes": parsed_classes.setting,
        "threshold": threshold_setting,
        "scores": scores,
        "class_dim": class_dim,
    }
    return _make_definition(
        settings,
        Vocabularies(spec, class_pair, columns=parsed_classes),
        MultilabelResult,
        ignore_policy,
        per_sample,
        False,
    )
