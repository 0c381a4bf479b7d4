"""The definitions of `Mean` and `Sums`, which accumulate float sums."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from streammetrics.core.definition import MetricDefinition
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CounterStore
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.convert import align_columns, convert_to_tensor
from streammetrics.inputs.shapes import broadcast_weight, is_same_shape
from streammetrics.kernels import select_backend, sums
from streammetrics.kernels.counter_view import get_body, get_header
from streammetrics.kernels.devices import get_summation_device, to_array, upload_tensor
from streammetrics.kernels.spec import HEADER_SIZE
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.mean import MeanResult

R = TypeVar("R", covariant=True)


class FloatSumsDefinition(MetricDefinition[R]):
    def create_store(self) -> CounterStore:
        return CounterStore(self.counter_count, is_floating=True)


class MeanDefinition(FloatSumsDefinition[MeanResult]):
    """The definition of `Mean`. Its batch has the values as `preds`, and no target."""

    settings, counter_count, takes_values, supports_fast_path = Settings({"kind": "Mean"}), HEADER_SIZE + 2, True, True

    _is_first_batch = True  # The first batch does not compile the fast path, to keep its latency low.

    def make_batch(self, values: Any, *, weight: Any = None) -> Batch:  # type: ignore[override]
        return Batch(values, None, weight, preds_name="values")

    def update_store(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        values = _to_summable_tensor(batch.preds, batch.preds_name)
        weight = None if batch.weight is None else _to_summable_tensor(batch.weight, "weight")
        if not values.ndim:
            values = values.expand(weight.shape if weight is not None and weight.ndim else 1)
        row_count, unpadded_row_count = len(values), batch.get_unpadded_row_count(len(values))
        if weight is not None:
            device = weight.device if values.is_cpu else values.device
            values, weight = (
                upload_tensor(values, device),
                upload_tensor(broadcast_weight(weight, values.shape), device),
            )
            weight = _check_weights(weight if unpadded_row_count == row_count else weight[:unpadded_row_count], batch)
        if unpadded_row_count and values.numel():
            select_backend(values.device, adds_floats=True).add_mean(
                store, values if unpadded_row_count == row_count else values[:unpadded_row_count], weight, transaction
            )
        batch.context.fast_path = None if self._is_first_batch else sums.find_mean_fast_path(batch.preds, batch.weight)
        self._is_first_batch = False
        return row_count

    def compute_result(self, state: State) -> MeanResult:
        return MeanResult(get_header(state[0].counts), *get_body(state[0].counts).tolist())


class UserSumsDefinition(FloatSumsDefinition[Any]):
    """Sums the output of a user accumulator's `per_row`. The fields are stored in sorted name order."""

    def __init__(self, accumulator: Any) -> None:
        self.user_accumulators, class_name, fields = (accumulator,), type(accumulator).__name__, accumulator.fields
        if not isinstance(fields, Mapping) or not fields or not all(isinstance(field, str) for field in fields):
            raise ValueError(
                f'{class_name}.fields must map each name to a shape, as in fields = {{"rows": ()}}. Got {fields!r}.'
            )
        self._shapes = {
            field: _parse_shape(fields[field], f"{class_name}.fields[{field!r}]") for field in sorted(fields)
        }
        self.counter_count = HEADER_SIZE + sum(map(math.prod, self._shapes.values()))
        checks.check_state_size(self.counter_count, "Use smaller fields.")
        shapes = {field: list(shape) for field, shape in self._shapes.items()}
        self.settings = Settings({"kind": "Sums", "name": class_name, "fields": shapes})

    def update_store(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        preds, target = convert_to_tensor(batch.preds, "preds"), convert_to_tensor(batch.target, "target")
        preds = align_columns(preds, batch.preds, batch.target, "preds")
        if not (row_count := len(target) if target.ndim else 1):
            return 0
        device = target.device if preds.is_cpu else preds.device
        with torch.no_grad():
            row_values = self.user_accumulators[0].per_row(upload_tensor(preds, device), upload_tensor(target, device))
        method_name = f"{self.settings.values['name']}.per_row"
        if not isinstance(row_values, Mapping) or row_values.keys() != self._shapes.keys():
            raise ValueError(f"{method_name} must return a dict with exactly the fields {list(self._shapes)}.")
        unpadded_row_count, device, tables = batch.get_unpadded_row_count(row_count), get_summation_device(device), []
        for field, shape in self._shapes.items():
            values = upload_tensor(_to_summable_tensor(row_values[field], field), device)
            if not is_same_shape(values.shape, (row_count, *shape)):
                raise ValueError(
                    f"{method_name} gave {field!r} the shape {tuple(values.shape)}, but it must be "
                    f"{(row_count, *shape)}: the field's shape for each row. "
                    "Keep the axis of rows, and sum over any others."
                )
            tables.append(values.reshape(row_count, -1)[:unpadded_row_count])
        weight = None
        if batch.weight is not None:
            weight = _check_weights(
                upload_tensor(broadcast_weight(_to_summable_tensor(batch.weight, "weight"), (row_count,)), device)[
                    :unpadded_row_count
                ],
                batch,
            )
        sums.add_column_sums(store, tables, weight, transaction)
        return row_count

    def compute_result(self, state: State) -> Any:
        end_offsets = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        field_sums = np.split(get_body(state[0].counts), end_offsets[:-1])
        fields = {
            name: flat_values.reshape(shape)[()]
            for (name, shape), flat_values in zip(self._shapes.items(), field_sums, strict=True)
        }
        with np.errstate(divide="ignore", invalid="ignore"):  # With no rows, 0 / 0 is NaN, as in built-in scores.
            return self.user_accumulators[0].read(**fields)


def _parse_shape(shape: Any, name: str) -> tuple[int, ...]:
    return tuple(
        checks.check_integer(name, size, 1) for size in (shape if isinstance(shape, tuple | list) else [shape])
    )


def _to_summable_tensor(value: Any, argument: str) -> Tensor:
    tensor = convert_to_tensor(value, argument)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.is_cpu else upload_tensor(tensor, get_summation_device(tensor.device))


def _check_weights(weight: Tensor, batch: Batch) -> Tensor:
    """Validate a CPU `weight`. On a device, invalid weights are counted, and `compute()` raises."""
    if weight.is_cpu and batch.context.can_raise:
        values = to_array(weight)
        if not (is_valid := (values >= 0) & (values < math.inf)).all():
            index = np.unravel_index(is_valid.argmin(), is_valid.shape)
            raise ValueError(
                f"weight holds {values[index].item()!r} {batch.row_description} {index[0]}, "
                "but weights must be finite and not negative."
            )
    return weight
