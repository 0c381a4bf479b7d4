"""Runs one kernel on the user's inputs, and caches a plan for each layout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streammetrics.inputs import one_hot
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Classes
from streammetrics.inputs.convert import align_columns, convert_to_array, convert_to_tensor
from streammetrics.inputs.errors import InvalidSampleReporter
from streammetrics.inputs.resize import resize_scores
from streammetrics.inputs.shapes import infer_layout, is_same_shape
from streammetrics.inputs.vocabularies import Vocabularies
from streammetrics.kernels import get_backend_name, make_fast_path, portable, select_backend
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.devices import get_summation_device, upload_tensor
from streammetrics.kernels.row_buffer import ChunkedRowBuffer
from streammetrics.kernels.spec import (
    INVALID_GROUP,
    BatchFastPath,
    BatchLayout,
    ClassIndices,
    CountSpec,
    Labels,
    RowCountOutputs,
    Tensors,
)
from streammetrics.kernels.threads import make_fork_safe
from streammetrics.kernels.transaction import InvalidBatchError, Transaction

KernelFactoryName = Literal[
    "make_count_kernel",
    "make_score_append_kernel",
    "make_class_index_kernel",
    "make_calibration_kernel",
    "make_row_count_kernel",
]
MAX_CACHED_PLANS = 1024
EMPTY_CLASS_INDICES = ClassIndices(torch.empty(0, device="cpu"), torch.empty(0, device="cpu"))
TENSOR_TYPES = frozenset([Tensor, type(None)])
ARRAY_TYPES = TENSOR_TYPES | {np.ndarray}


@dataclass(slots=True)
class Plan:
    kernel: Any  # the kernel prepared for `layout`, or None for an empty batch
    row_count: int  # includes padding rows, which `layout` excludes
    layout: BatchLayout
    is_reusable: bool


class ClassifiedBatch(NamedTuple):
    """A validated batch, with the true and predicted class index of each sample."""

    spec: CountSpec
    plan: Plan
    tensors: Tensors
    true_indices: Tensor
    predicted_indices: Tensor

    @property
    def is_empty(self) -> bool:
        return self.plan.kernel is None

    @property
    def scores(self) -> Tensor:
        return portable.get_scores(self.spec, self.plan.layout, self.tensors[0])

    @property
    def weight(self) -> Tensor | None:
        weight, layout = self.tensors[2], self.plan.layout
        if weight is None or layout.weight is None:
            return None
        return portable.view_operand(weight, layout, layout.weight, self.spec.columns)

    @property
    def groups(self) -> Tensor | None:
        """Each sample's group index, or a negative code."""
        groups, layout = self.tensors[3], self.plan.layout
        if groups is None or layout.groups is None or layout.groups.labels is None:
            return None
        return portable.to_class_indices(portable.view_operand(groups, layout, layout.groups), layout.groups.labels)


class Dispatcher:
    """Converts each batch for one spec, infers its layout, and passes it to the back end of its device.

    Args:
        vocabularies: The spec, and the `Vocabulary` of each input.
        kernel: The name of the back ends' function that prepares the kernel.
        strict: Whether an invalid sample raises, where detecting it needs no device synchronization.
        reads_one_hot: Whether a target in the shape of the scores is one-hot. None infers it from the batches.
        supports_on_invalid_wrong: Whether errors may suggest on_invalid="wrong".
    """

    def __init__(
        self,
        vocabularies: Vocabularies,
        kernel: KernelFactoryName = "make_count_kernel",
        *,
        strict: bool = False,
        reads_one_hot: bool | None = False,
        supports_on_invalid_wrong: bool = True,
    ) -> None:
        self.vocabularies, self.spec, self._kernel_name = vocabularies, vocabularies.spec, kernel
        self.strict, self._declared_one_hot, self._supports_on_invalid_wrong = (
            strict,
            reads_one_hot,
            supports_on_invalid_wrong,
        )
        self._plans: dict[Any, Plan] = {}
        self._fast_paths: dict[Any, BatchFastPath] = {}
        self._is_first_batch = True

    @classmethod
    def from_class_index_spec(cls, spec: CountSpec) -> "Dispatcher":
        """Return a dispatcher for the output of `classify_batch`: class indices or negative codes, columns last."""
        groups = spec.groups and Labels(spec.groups.size)
        target, preds = Labels(spec.target.size, min_index=INVALID_GROUP), Labels(spec.preds.size)
        spec = replace(spec, target=target, preds=preds, groups=groups, class_dim=-1)
        return cls(Vocabularies(spec, Classes(target.size, min_count=1)))

    def create_variant(self, kernel: KernelFactoryName | None = None, **overrides: Any) -> "Dispatcher":
        """Return a dispatcher with the same options, but another `kernel` or `overrides` of the vocabularies."""
        return Dispatcher(
            replace(self.vocabularies, **overrides),
            kernel or self._kernel_name,
            strict=self.strict,
            reads_one_hot=self._declared_one_hot,
            supports_on_invalid_wrong=self._supports_on_invalid_wrong,
        )

    def dispatch_batch(
        self, destination: CounterBuffer | ChunkedRowBuffer | RowCountOutputs, batch: Batch, transaction: Transaction
    ) -> int:
        """Add to `transaction` the operations that count or store `batch`. Return its row count, including padding."""
        tensors, fast_path, row_count = batch.inputs, None, 0
        if self._fast_paths:
            tensors = tensors if TENSOR_TYPES.issuperset(map(type, tensors)) else self.convert_inputs(batch)
            fast_path = self._fast_paths.get(self._get_fast_path_key(tensors, batch))
            row_count = fast_path.get_row_count(tensors) if fast_path else 0
        make_error = (
            partial(self._make_invalid_sample_error, batch) if self.strict and batch.context.can_raise else None
        )
        if fast_path and row_count and batch.get_unpadded_row_count(row_count) == row_count:
            fast_path.launch_batch(tensors, destination, make_error, transaction)
        else:
            tensors, plan = self.get_or_create_plan(batch, tensors)
            if plan.kernel is not None:
                plan.kernel(tensors, destination, make_error, transaction)
            row_count, fast_path = plan.row_count, self._cache_fast_path(plan, tensors, batch)
        batch.context.fast_path = fast_path
        return row_count

    def try_fast_update(self, destination: CounterBuffer | ChunkedRowBuffer, batch: Batch, progress: object) -> bool:
        """Count `batch` and advance `progress` in one compiled call.

        Return False, and change nothing, if no fast path matches or the fast path rejects an invalid sample.
        """
        if not self._fast_paths or not ARRAY_TYPES.issuperset(input_types := set(map(type, tensors := batch.inputs))):
            return False
        tensors = self.convert_inputs(batch) if np.ndarray in input_types else tensors
        fast_path = batch.context.fast_path = self._fast_paths.get(self._get_fast_path_key(tensors, batch))
        return bool(fast_path and fast_path.try_fast_update(tensors, destination, progress, self.strict))

    def compute_batch_counts(self, batch: Batch) -> CounterBuffer:
        """Count `batch` into a new buffer, and commit immediately."""
        count_single_batch(self.dispatch_batch, buffer := CounterBuffer(self.spec.size), batch)
        return buffer

    def classify_batch(self, batch: Batch, tensors_and_plan: tuple[Tensors, Plan] | None = None) -> ClassifiedBatch:
        """Compute each sample's class indices immediately, without changing any store. Needs a class index kernel."""
        tensors, plan = tensors_and_plan or self.get_or_create_plan(batch)
        try:
            class_indices = (
                plan.kernel(tensors, self.strict and batch.context.can_raise) if plan.kernel else EMPTY_CLASS_INDICES
            )
        except InvalidBatchError:
            raise self._make_invalid_sample_error(batch) from None
        return ClassifiedBatch(self.spec, plan, tensors, *class_indices)

    def infer_target_encoding(self, batches: Sequence[Batch]) -> None:
        """Infer whether the target is one-hot from all `batches` of one update, and record it in their context."""
        if not batches or self._declared_one_hot is not None or (context := batches[0].context).one_hot:
            return
        ambiguous: list[tuple[Batch, Tensors]] = []
        unambiguous: list[tuple[Batch, Tensors]] = []
        for batch in batches:
            tensors = self.convert_inputs(batch)
            (ambiguous if self._is_encoding_ambiguous(batch, tensors) else unambiguous).append((batch, tensors))
        for batch, tensors in unambiguous:
            self._infer_batch_encoding(batch, tensors)
        if context.one_hot:
            return
        if ambiguous and any(is_same_shape(preds.shape, target.shape) for _, (preds, target, *_) in unambiguous):
            context.one_hot, context.has_proved_labels = False, True  # All batches of an update share one encoding.
        elif len(ambiguous) == 1:
            self._infer_batch_encoding(*ambiguous[0])
        elif ambiguous:  # Infer from their concatenated rows.
            axis, targets = self.spec.class_dim, [tensors[1] for _, tensors in ambiguous]
            rows = torch.cat([target.movedim(axis, -1).flatten(0, -2) for target in targets])
            rows = rows.view(-1, *[1] * (targets[0].ndim - 2), rows.shape[1]).movedim(-1, axis)
            self._infer_batch_encoding(ambiguous[0][0], (rows, rows, None, None))
        # On a device the check that follows label maps is deferred, so each batch must run its own.
        context.has_proved_labels |= context.one_hot is False and all(tensors[0].is_cpu for _, tensors in ambiguous)

    def convert_inputs(self, batch: Batch, needs_scores: bool = True) -> Tensors:
        """Convert the inputs to tensors on one device: an accelerator, if `preds` or `target` is on one.

        Without `needs_scores`, resized predictions have only their shape.
        """
        vocabularies = self.vocabularies
        preds = convert_to_tensor(batch.preds, batch.preds_name, vocabularies.preds)
        target = convert_to_tensor(batch.target, "target", vocabularies.target)
        if target is not batch.target:
            preds = align_columns(preds, batch.preds, batch.target, batch.preds_name, vocabularies.target.columns)
        if preds.ndim > target.ndim > 1 and preds.shape[0] == 1 != target.shape[0] and not self.spec.columns:
            target = target[None]  # one image, whose target was squeezed: it is one row, not many
        if vocabularies.resizes_scores:
            preds = resize_scores(
                self.spec, preds, target, bool(self._declared_one_hot), _classify_pixels if needs_scores else None
            )
        if batch.weight is None and batch.groups is None and preds.is_cpu and target.is_cpu:
            return preds, target, None, None
        device = target.device if preds.is_cpu else preds.device
        device = device if batch.weight is None else get_summation_device(device)
        weight = None if batch.weight is None else convert_to_tensor(batch.weight, "weight", vocabularies.weight)
        if weight is not None:
            weight = align_columns(weight, batch.weight, batch.target, "weight", vocabularies.weight.columns)
        return (
            upload_tensor(preds, device),
            upload_tensor(target, device),
            None if weight is None else upload_tensor(weight, device),
            None
            if batch.groups is None
            else upload_tensor(convert_to_tensor(batch.groups, "groups", vocabularies.groups), device),
        )

    def read_target(self, batch: Batch) -> tuple[Tensor, bool]:
        """Return the target as a tensor, and whether it is one-hot."""
        tensors = self.convert_inputs(batch, needs_scores=False)
        self._infer_batch_encoding(batch, tensors)
        return tensors[1].detach(), one_hot.is_one_hot(self.spec, *tensors[:2], self._get_target_encoding(batch))

    def _get_target_encoding(self, batch: Batch) -> bool | None:
        return batch.context.one_hot if self._declared_one_hot is None else self._declared_one_hot

    def _has_class_names(self, batch: Batch, tensors: Tensors) -> bool:
        """Return whether the target holds class names. Those are labels, even if their indices look one-hot."""
        if not self.vocabularies.classes.has_names or isinstance(batch.target, Tensor) or tensors[1].ndim < 2:
            return False
        raw_target = convert_to_array(batch.target, "target", self.vocabularies.target)
        return one_hot.are_label_maps(*tensors[:2]) and bool(raw_target.size) and isinstance(raw_target.flat[0], str)

    def _is_encoding_ambiguous(self, batch: Batch, tensors: Tensors) -> bool:
        return one_hot.is_encoding_ambiguous(self.spec, tensors) and not self._has_class_names(batch, tensors)

    def _infer_batch_encoding(self, batch: Batch, tensors: Tensors) -> Tensors:
        """Record in `batch.context` the target encoding that `tensors` prove. Return the tensors to count."""
        context, (preds, target, weight, groups) = batch.context, tensors
        if self._declared_one_hot is not None or context.one_hot:
            return tensors
        if context.one_hot is None:
            context.one_hot = (
                False if self._has_class_names(batch, tensors) else one_hot.detect_one_hot(self.spec, tensors)
            )
        elif not context.has_proved_labels and self._is_encoding_ambiguous(batch, tensors):
            return preds, one_hot.check_labels(self.spec, tensors, context.label_ndim == target.ndim), weight, groups
        if one_hot.are_label_maps(preds, target) and not one_hot.could_be_one_hot(self.spec, preds, target):
            context.label_ndim = target.ndim if context.one_hot is False else 0
        return tensors

    def _get_encoding_key(self, batch: Batch) -> Any:
        """Return the state inferred from earlier batches that a plan or a fast path depends on."""
        return self._declared_one_hot is None and (batch.context.one_hot, batch.context.label_ndim)

    def _get_fast_path_key(self, tensors: Tensors, batch: Batch) -> tuple[Any, ...]:
        """Return a cache key that distinguishes the kinds of batch that a program is likely to alternate between."""
        preds, target, weight, _ = tensors
        return self._get_encoding_key(batch), preds.is_cpu, preds.dtype, preds.ndim, target.ndim, weight is None

    def get_or_create_plan(self, batch: Batch, inputs: tuple[Any, ...] = ()) -> tuple[Tensors, Plan]:
        """Return the tensors of `batch` and their plan. `inputs` are its converted tensors, if the caller has them."""
        inputs = inputs or batch.inputs
        plan = self._plans.get((self._get_encoding_key(batch), _get_plan_key(inputs)))
        if plan and (batch.count_unpadded_rows is None or batch.count_unpadded_rows(plan.row_count) == plan.row_count):
            return inputs, plan

        tensors = self.convert_inputs(batch) if inputs[0] is batch.preds or inputs[1] is batch.target else inputs
        tensors = self._infer_batch_encoding(batch, tensors)
        encoding = self._get_target_encoding(batch)
        plan = self._plans.get(key := (self._get_encoding_key(batch), _get_plan_key(tensors)))
        if plan and batch.get_unpadded_row_count(plan.row_count) == plan.row_count:
            return tensors, plan

        layout = infer_layout(
            self.spec, tensors, one_hot.is_one_hot(self.spec, tensors[0], tensors[1], encoding), batch.preds_name
        )
        label_layout = layout._replace(target=layout.target._replace(labels=None)) if layout.one_hot else layout
        row_count, unpadded_row_count = layout.shape[0], batch.get_unpadded_row_count(layout.shape[0])
        is_encoding_unknown = encoding is None and (layout.one_hot or one_hot.are_label_maps(*tensors[:2]))
        if self._declared_one_hot is None and encoding is False and one_hot.are_label_maps(*tensors[:2]):
            # Each batch whose shape allows one-hot must be checked separately.
            layout = layout._replace(one_hot_size=(self.spec.class_dim, self.spec.target.size))
            is_encoding_unknown = one_hot.could_be_one_hot(self.spec, *tensors[:2])
        is_reusable = (
            self.vocabularies.check_numeric_labels(batch.inputs, label_layout)
            and unpadded_row_count == row_count
            and not is_encoding_unknown
        )
        layout = layout._replace(shape=(unpadded_row_count, *layout.shape[1:]))
        adds_floats = bool(self.spec.calibration or layout.weight) and self._kernel_name != "make_score_append_kernel"
        make_kernel = getattr(select_backend(tensors[0].device, adds_floats), self._kernel_name)
        plan = Plan(make_kernel(self.spec, layout) if math.prod(layout.shape) else None, row_count, layout, is_reusable)
        if len(self._plans) >= MAX_CACHED_PLANS:
            self._plans.clear()
        if is_reusable:
            self._plans[key] = plan
        return tensors, plan

    def _cache_fast_path(self, plan: Plan, tensors: Tensors, batch: Batch) -> BatchFastPath | None:
        """Compile and cache a fast path for `plan`. The first batch skips this, to avoid the compilation latency."""
        is_first_batch, self._is_first_batch = self._is_first_batch, False
        fast_path = make_fast_path(plan.kernel, tensors) if plan.is_reusable and not is_first_batch else None
        if fast_path:
            self._fast_paths[self._get_fast_path_key(tensors, batch)] = fast_path
        return fast_path

    def _make_invalid_sample_error(self, batch: Batch) -> ValueError:
        tensors, plan = self.get_or_create_plan(batch)
        return InvalidSampleReporter(
            self.vocabularies, plan.layout, tensors, batch, self._supports_on_invalid_wrong
        ).make_error()


@make_fork_safe
def count_single_batch(update: Callable[[Any, Batch, Transaction], int], store: Any, batch: Batch) -> int:
    """Count `batch` into a new `store` with a definition's or dispatcher's `update` method. Return the row count."""
    row_count = update(store, batch, transaction := Transaction())
    transaction.commit()
    return row_count


def _classify_pixels(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the arg-max of (N, C, H, W) `scores`, and a negative code where it is undefined. `torch.max` is slower."""
    target = scores.new_zeros((), dtype=torch.uint8).expand(len(scores), *scores.shape[2:])
    classified = _get_pixel_dispatcher(scores.shape[1], get_backend_name(scores.device)).classify_batch(
        Batch(scores, target)
    )
    return classified.predicted_indices, classified.true_indices


@cache
def _get_pixel_dispatcher(class_count: int, backend_name: str) -> Dispatcher:
    """Plans belong to one back end, so `backend_name` is part of the cache key."""
    spec = CountSpec(Labels(class_count), Labels(class_count))
    return Dispatcher(Vocabularies(spec, Classes(class_count, min_count=2)), "make_class_index_kernel")


def _get_plan_key(inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Return the plan cache key of `inputs`, or None if they need conversion before a kernel can read them."""
    signature: list[Any] = [torch.are_deterministic_algorithms_enabled()]
    for tensor in inputs:
        if tensor is None:
            signature.append(None)
        elif type(tensor) is not Tensor or tensor.is_neg() or tensor.is_nested or tensor.layout is not torch.strided:
            return None
        else:
            signature += tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device
    return tuple(signature)
