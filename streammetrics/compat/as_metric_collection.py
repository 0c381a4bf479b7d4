"""Presents every score of an accumulator as a metric object, for Lightning's `log_dict`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric

from streammetrics.compat.base import AsMetric
from streammetrics.core.accumulator import Accumulator
from streammetrics.results.flat import flatten_scores
from streammetrics.results.selection import ScoreSelection, materialize_selection

R = TypeVar("R")


class AsMetricCollection(AsMetric[R]):
    """Makes an accumulator, usually a `Collection`, an object that `self.log_dict` takes.

    Its keys are those of `to_dict()` before any update, which excludes discovered groups. All are read from one total
    over the ranks, and Lightning resets it after each epoch.

    Use one instance for each loader. In `training_step`, log it with `on_step=False,
    on_epoch=True`, or call it in place of `update()`, which also scores the batch and synchronizes with a GPU.

    Args:
        accumulator: The accumulator to wrap. The metric updates a copy of it.
        prefix: Starts every key.
        scores: The scores to log, as `to_dict` takes them.
        per_class: Whether to log the scores of each class too.
        kwargs: `process_group` and `sync_on_compute`, as for any torchmetrics metric.

    >>> import streammetrics as sm
    >>> val = AsMetricCollection(sm.Collection({"spam": sm.Binary(), "loss": sm.Mean()}), "val/", ["recall"])
    >>> val.update([0.9, 0.2], [1, 1], loss=0.25)
    >>> val.compute()
    {'val/spam/recall': tensor(0.5000), 'val/loss': tensor(0.2500)}
    """

    def __init__(
        self,
        accumulator: Accumulator[R],
        prefix: str = "",
        scores: ScoreSelection = None,
        *,
        per_class: bool = False,
        **kwargs: Any,
    ) -> None:
        scores = materialize_selection(scores)
        super().__init__(
            accumulator, partial(flatten_scores, prefix=prefix, per_class=per_class, scores=scores), **kwargs
        )
        keys = self.score(accumulator._create_empty_copy().compute(sync=False))
        self.score_metrics = torch.nn.ModuleList(_ScoreMetric(self, key) for key in keys)
        self._unread_scores: dict[str, Tensor] = {}
        self._loader_index: int | None = None  # during an evaluation, from the `DropPadding` callback
        self._logged_loader_index: int | None = None  # since the last reset

    def items(self) -> Iterator[tuple[str, Any]]:
        """Return each key with a metric object for its score, as `log_dict` needs them."""
        if self._loader_index is not None:
            if self._logged_loader_index not in (None, self._loader_index):
                raise ValueError(
                    f"One AsMetricCollection is logged for dataloader_idx {self._logged_loader_index} and "
                    f"{self._loader_index}, which would mix their counts. Create one for each loader. To pool the "
                    "loaders, log it in on_validation_epoch_end or on_test_epoch_end."
                )
            self._logged_loader_index = self._loader_index
        return ((metric.key, metric) for metric in self.score_metrics)  # type: ignore[misc]

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Accumulate a batch. It takes the accumulator's arguments."""
        super().update(*args, **kwargs)
        self._unread_scores.clear()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulate a batch, and return the scores of that batch alone."""
        scores = super().forward(*args, **kwargs)
        for metric in self.score_metrics:
            metric._forward_cache = scores[metric.key]
        return scores

    def reset(self) -> None:
        """Clear all counts."""
        super().reset()
        self._unread_scores.clear()
        self._logged_loader_index = None

    def _pop_score(self, key: str) -> Tensor:
        """A key that is read again starts a new total, so every rank enters the same collectives, updated or not."""
        if key not in self._unread_scores:
            self._unread_scores.update(self.compute())
        return self._unread_scores.pop(key)


class _ScoreMetric(Metric):
    """One key of an `AsMetricCollection`, which holds the state."""

    full_state_update = False

    def __init__(self, owner: AsMetricCollection[Any], key: str) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        self.key, self._owners = key, [owner]  # In a list, the owner is not registered as a child module.

    @property
    def update_called(self) -> bool:
        return True  # Another rank may have had the batches.

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{self.key!r} has no state of its own. Update its AsMetricCollection.")

    def compute(self) -> Tensor:
        return self._owners[0]._pop_score(self.key)

    def reset(self) -> None:
        super().reset()
        self._owners[0].reset()
