"""Sums of floats: a mean, and the base for accumulators of your own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.definition import get_or_create_definition
from streammetrics.definitions.sums import MeanDefinition, UserSumsDefinition
from streammetrics.results.mean import MeanResult


class Mean(Accumulator[MeanResult]):
    """The mean of a stream of numbers, such as the loss. It sums in float64, and leaves out a sampler's padding.

    >>> loss = Mean()
    >>> loss.update([0.5, 1.5, 1.0])  # one for each row, as reduction="none" gives
    >>> loss.update(3.0, weight=1)  # or a batch's mean, weighted by its rows
    >>> loss.compute().mean()
    1.5
    """

    def __init__(self) -> None:
        super().__init__(get_or_create_definition(MeanDefinition))

    def update(self, values: Any, *, weight: Any = None) -> None:  # type: ignore[override]
        """Counts every element of `values`, with no wait for a GPU. A NaN among them makes the mean NaN.

        Args:
            values: A number, or a tensor, array, list or column whose first axis is the rows.
            weight: One number for the batch, for each row or for each value. Give a batch's mean the weight of
                its rows, or a small last batch would count as much as a full one.
        """
        if not self._try_fast_update(values, None, weight):
            self._submit_update((values,), {"weight": weight})


class Sums(Accumulator[Any]):
    """The base for an accumulator of your own, whose score can be read from sums over the rows.

    Declare `fields`, and write `per_row` and `read`. Weights, padding, ranks, checkpoints, pickles, `Grouped`,
    `Window` and `Collection` then work. If you write an `__init__`, call `super().__init__()`.

    Attributes:
        fields: The name and shape of each sum. They are kept in float64.

    >>> import torch
    >>> class Margin(Sums):
    ...     fields = {"margin": (), "rows": ()}
    ...
    ...     def per_row(self, preds, target):
    ...         best = preds.topk(2).values
    ...         return {"margin": best[:, 0] - best[:, 1], "rows": torch.ones_like(target)}
    ...
    ...     def read(self, margin, rows):
    ...         return float(margin / rows)
    >>> margin = Margin()
    >>> margin.update(torch.tensor([[0.75, 0.25], [0.5, 0.5]]), torch.tensor([0, 1]))
    >>> margin.compute()
    0.25
    """

    fields: Mapping[str, tuple[int, ...]] = {}

    def __init__(self) -> None:
        super().__init__(UserSumsDefinition(self))

    def per_row(self, preds: Tensor, target: Tensor) -> Mapping[str, Any]:
        """For each field, what each row adds to it: a tensor with the rows first, and then the field's shape.

        `preds` and `target` are tensors on one device, and no gradient is recorded. Weights are applied afterwards.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a per_row(self, preds, target) method.")

    def read(self, *args: Any, **sums: Any) -> Any:
        """What `compute()` returns, from each field's sum, passed by name as a NumPy float or array.

        For `to_dict()` in a `Collection` or `Grouped`, return a number, an array, or a dict of those.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a read() method, with an argument for each field.")

    def _init_from_settings(self, settings: dict[str, Any], user_accumulators: Iterator[Accumulator[Any]]) -> None:
        Sums.__init__(self)

    def _create_empty_copy(self) -> Sums:
        clone = object.__new__(type(self))
        clone.__dict__.update(self._get_extra_attributes())
        Sums.__init__(clone)
        return clone
