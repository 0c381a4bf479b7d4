"""A running mean, under torchmetrics' name."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from streammetrics.compat.base import Adapter
from streammetrics.compat.module_aliases import make_fallback_getattr
from streammetrics.inputs import checks
from streammetrics.inputs.convert import convert_to_tensor
from streammetrics.kernels.devices import upload_tensor
from streammetrics.sums import Mean

__getattr__ = make_fallback_getattr("torchmetrics.aggregation")


class MeanMetric(Adapter):
    """The mean of a stream of numbers, summed in float64.

    To exclude a sampler's padding, pass one value per row, as reduction="none" returns.

    Args:
        nan_strategy: How to handle a NaN value or weight. "warn" and "error" check for NaN, which synchronizes with a
            GPU, and "warn" then skips it. "ignore" skips it, "disable" counts it, and a float replaces it.
        kwargs: `process_group` and `sync_on_compute`, as for any torchmetrics metric.

    >>> loss = MeanMetric()
    >>> loss.update(torch.tensor([1.0, 2.0]))
    >>> loss.update(4.5, weight=2)
    >>> loss.compute()
    tensor(3.)
    """

    is_differentiable: Any = None

    def __init__(self, nan_strategy: str | float = "warn", **kwargs: Any) -> None:
        if not isinstance(nan_strategy, float):
            checks.check_choice("nan_strategy", nan_strategy, "error", "warn", "ignore", "disable")
        super().__init__([Mean()], **kwargs)
        self.nan_strategy, self._float = nan_strategy, torch.get_default_dtype()

    def update(self, value: float | Tensor, weight: float | Tensor | None = None) -> None:
        """Accumulate every element of `value`, with a `weight` that broadcasts to its shape."""
        self._accumulate_values(*self._apply_nan_strategy(value, weight))

    def _forward_batch(self, value: float | Tensor, weight: float | Tensor | None = None) -> Tensor:
        values, weights = self._apply_nan_strategy(value, weight)
        # As in torchmetrics, the batch's mean stays on its device and keeps its gradient.
        float_values = values.to(self._float)
        mean = (
            float_values.mean() if weights is None else self._to_tensor((float_values * weights).sum() / weights.sum())
        )
        self._accumulate_values(values, weights)
        return mean

    def _accumulate_values(self, values: Tensor, weights: Tensor | None) -> None:
        self._get_owned_accumulators()[0].update(values, weight=weights)
        self._increment_update_count()

    def _apply_nan_strategy(self, value: Any, weight: Any) -> tuple[Tensor, Tensor | None]:
        """Apply `nan_strategy`. A skipped NaN gets a weight of 0, so that the other rows keep their indices."""
        values = value if isinstance(value, Tensor) else convert_to_tensor(value, "value")
        weights = None
        if weight is not None:
            weights = upload_tensor(convert_to_tensor(weight, "weight"), values.device).broadcast_to(values.shape)
        if self.nan_strategy == "disable" or values.is_meta:
            return values, weights
        if weights is None and values.is_cpu and not math.isnan((values.sum() if values.ndim else values).item()):
            return values, None  # One sum rules out NaN faster than an elementwise check.
        nan_mask = values.isnan() if weights is None else values.isnan() | weights.isnan()
        if (values.is_cpu or self.nan_strategy in {"warn", "error"}) and not nan_mask.any():
            return values, weights
        if self.nan_strategy == "error":
            raise RuntimeError("Encountered `nan` values in tensor. Check the model for overflow.")
        if self.nan_strategy == "warn":
            warnings.warn("Encountered `nan` values in tensor. They are left out of the mean.", stacklevel=3)
        fill_value, fill_weight = (self.nan_strategy, 1.0) if isinstance(self.nan_strategy, float) else (0.0, 0.0)
        return torch.where(nan_mask, fill_value, values), torch.where(
            nan_mask, fill_weight, 1.0 if weights is None else weights
        )

    def compute(self) -> Tensor:
        """Return the mean of all accumulated values, over all ranks."""
        return self._to_tensor(self._compute_total(self.accumulators[0]).mean(), self.device)
