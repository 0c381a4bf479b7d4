"""The metrics that are computed from counts: their shared arguments, and torchmetrics' conventions."""

from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from streammetrics.classification import Binary, Multiclass, Multilabel
from streammetrics.compat import fused
from streammetrics.compat.signatures import SignatureCopyingMetric, check_optional_choice
from streammetrics.compat.tables import BatchCache, CountTable, TorchmetricsRows, TorchmetricsTables
from streammetrics.core.accumulator import Accumulator
from streammetrics.inputs import checks
from streammetrics.kernels.spec import Averaging, LinearScore
from streammetrics.kernels.torch_internals import count_modifications
from streammetrics.kernels.transaction import Transaction
from streammetrics.results import formulas
from streammetrics.results.formulas import Counts, Ratio, Values

MAX_CLASSES_FOR_MATRIX = 32  # With more classes, summing a matrix would slow every forward().
STAT_NAMES = ("tp", "fp", "tn", "fn")
STATE_NAMES = {*STAT_NAMES, "confmat"}
READ_ONLY_MESSAGE = (
    "{name} is a copy of the counts, so writing to it would change nothing. Count with super().update(), "
    "and work on a clone() in compute(), or subclass torchmetrics' own class."
)


class CountedMetric(SignatureCopyingMetric):
    """A metric of a `CountTable`. Each subclass implements `_compute_value`."""

    _supports_zero_division: ClassVar[bool] = False
    _needs_matrix = False
    _shown: ClassVar[dict[str, Tensor]] = {}  # state tensors returned since the last `compute`. Pickles contain it.

    threshold = 0.5
    top_k = 1
    multidim_average = "global"
    zero_division = 0.0
    on_invalid = "raise"
    normalize: Any = None

    @classmethod
    def _get_extra_keywords(cls) -> dict[str, Any]:
        return super()._get_extra_keywords() | {"zero_division": 0, "on_invalid": "raise"}

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        if self.zero_division != 0 and not self._supports_zero_division:
            raise ValueError(f"zero_division={self.zero_division!r} is not supported by {type(self).__name__}.")
        if self.zero_division == self.zero_division:  # It may be NaN.
            checks.check_number("zero_division", self.zero_division)
        check_optional_choice("average", self.average, "micro", "macro", "weighted")
        is_samplewise = (
            checks.check_choice("multidim_average", self.multidim_average, "global", "samplewise") == "samplewise"
        )

        native_accumulator: Accumulator[Any]
        input_options: dict[str, Any] = self._get_input_options() | {"on_invalid": self.on_invalid}
        if self.task == "multiclass":  # `scores` does not affect an argmax.
            has_matrix = self._needs_matrix or (self.num_classes <= MAX_CLASSES_FOR_MATRIX and not is_samplewise)
            checks.check_state_size(
                self.num_classes**2 if has_matrix else 0, "Use fewer classes, or a score with no matrix."
            )
            native_accumulator = Multiclass(
                top_k=checks.check_integer("top_k", self.top_k), confusion_matrix=has_matrix, **input_options
            )
        else:
            accumulator_class = Binary if self.task == "binary" else Multilabel
            native_accumulator = accumulator_class(
                threshold=self.threshold, scores=self.scores or "probabilities", **input_options
            )
        return [
            (TorchmetricsRows if is_samplewise else self._get_global_accumulator_class())(
                native_accumulator, guess=self.scores is None
            )
        ]

    def _get_global_accumulator_class(self) -> type[TorchmetricsTables]:
        """Return the accumulator class for multidim_average="global"."""
        return TorchmetricsTables

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Accumulate a batch. After an exception nothing is counted."""
        accumulator = self._get_owned_accumulators()[0]
        if accumulator._definition.detects_score_type:
            accumulator.update_both_score_types(preds, target)
        else:
            accumulator.update(preds, target)
        self._increment_update_count()

    def _forward_batch(
        self, preds: Tensor, target: Tensor, batch_cache: BatchCache | None = None, with_value: bool = True
    ) -> Any:
        """Metrics with equal settings that receive the same `batch_cache` count the batch once."""
        if batch_cache is None and (
            values := fused.try_fused_update([self], [*self._get_owned_accumulators()], preds, target, with_scores=True)
        ):
            return values[0]
        accumulator = self._get_owned_accumulators()[0]
        with accumulator._lock:
            table = accumulator.stage_update(
                preds, target, {} if batch_cache is None else batch_cache, transaction := Transaction()
            )
            value = self._compute_tensor(table) if with_value else None
            transaction.commit()
        self._increment_update_count()
        return value

    def _compute_functional_value(self, preds: Tensor, target: Tensor) -> Tensor:
        accumulator: Any = self.accumulators[0]
        if (value := fused.try_fused_score(self, preds, target, self.validate_args)) is not None:
            return value
        return self._to_tensor(self._compute_value(accumulator.compute_batch_table(preds, target, self.validate_args)))

    def compute(self) -> Tensor:
        """Return the value of all accumulated batches, over all ranks."""
        for name, state in self.__dict__.pop("_shown", {}).items():
            if count_modifications(state):
                raise AttributeError(READ_ONLY_MESSAGE.format(name=name))
        return self._compute_tensor(self._compute_total(self.accumulators[0]), self.device)

    def _compute_tensor(self, table: CountTable, device: torch.device | None = None) -> Tensor:
        value = self._to_tensor(self._compute_value(table), device)
        return value.squeeze() if value.ndim and value.numel() == 1 else value

    def _compute_value(self, table: CountTable) -> Values:
        raise NotImplementedError

    def _get_score_key(self) -> Hashable | None:
        """Return what `_describe_score` depends on besides the definition, or None if no kernel computes the score."""
        return None

    def _describe_score(self, class_count: int) -> LinearScore:
        raise NotImplementedError

    # Users' subclasses read torchmetrics' states in their own `compute`.

    def __getattr__(self, name: str) -> Any:
        if name not in STATE_NAMES:
            return super().__getattr__(name)
        table = self.accumulators[0].compute(sync=self._is_synced, group=self.process_group)
        with torch.inference_mode(False):  # Inference tensors have no version counter to detect writes.
            counts = table.matrix if name == "confmat" else getattr(table.counts, name)
            state = self._to_tensor(counts.copy(), self.device)
            if name != "confmat":
                is_pooled = self.task == "multiclass" and self.average == "micro" and self.top_k == 1
                state = torch.atleast_1d(state.sum(-1) if is_pooled else state)
        self.__dict__["_shown"] = self._shown | {name: state}
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STATE_NAMES:
            raise AttributeError(READ_ONLY_MESSAGE.format(name=name))
        super().__setattr__(name, value)

    def _final_state(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self, name) for name in STAT_NAMES)


class AveragedMetric(CountedMetric):
    """A ratio for each class, and torchmetrics' average of them."""

    beta = 1.0
    _top_k_needs_support: ClassVar[bool] = False
    _undefined_value: ClassVar[float | None] = None  # the value for a zero denominator, if not `zero_division`

    def _compute_ratio(self, counts: Counts) -> Ratio:
        raise NotImplementedError

    def _get_class_mask(self, counts: Counts) -> Values:
        if self.task == "multilabel" or self.average == "micro":
            return True
        return counts.support > 0 if self.top_k > 1 and self._top_k_needs_support else counts.seen

    def _get_score_key(self) -> Hashable | None:
        return (type(self), self.average, self.zero_division, self.beta) if self._float is torch.float32 else None

    def _describe_score(self, class_count: int) -> LinearScore:
        """Evaluate `_compute_ratio` and `_get_class_mask` on unit counts, to extract their coefficients."""
        unit_counts = np.eye(4)
        class_mask = self._get_class_mask(Counts(*unit_counts[:3, :, None].repeat(class_count, -1)))
        coverage = 2 ** np.arange(4) @ np.broadcast_to(class_mask, (4, class_count))
        average = Averaging.PER_CLASS if self.average in {None, "none"} else Averaging[self.average.upper()]
        return LinearScore(
            *self._compute_ratio(Counts(*unit_counts)), self._undefined_value or self.zero_division, average, coverage
        )

    def _compute_value(self, table: CountTable) -> Values:
        counts, average = table.counts, None if self.average == "none" else self.average
        class_mask = self._get_class_mask(counts) if average in {"macro", "micro"} else True
        return formulas.compute_class_average(
            self._compute_ratio(counts), average, counts, class_mask, self._undefined_value or self.zero_division, 0.0
        )
