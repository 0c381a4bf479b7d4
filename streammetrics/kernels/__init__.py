"""Counting kernels and back-end selection. This package does not depend on any metric."""

import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from streammetrics.kernels import threads as threads  # registers the fork handlers on import
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.devices import (
    get_device,
    get_widest_float,
    to_array,
    to_host_array,
    to_tensor,
)
from streammetrics.kernels.spans import Grammar
from streammetrics.kernels.spec import (
    Array,
    BatchFastPath,
    BatchLayout,
    ClassIndexKernel,
    ClassIndices,
    CountSpec,
    FastPath,
    Launch,
    MeanMask,
    RowCountOutputs,
    Tensors,
)
from streammetrics.kernels.transaction import Transaction

BACKENDS = ("cpu", "cuda", "portable")


class Backend(Hashable, Protocol):
    FUSES_ROW_SCORES: bool  # whether the count kernel is the fastest way to score rows, given `spec.row_factors`

    def make_count_kernel(self, spec: CountSpec, layout: BatchLayout) -> Launch:
        """Return a function that adds a batch with this `layout` to a `CounterBuffer`."""

    def make_class_index_kernel(self, spec: CountSpec, layout: BatchLayout) -> ClassIndexKernel:
        """Return a function that computes each sample's true and predicted class index."""

    def make_score_append_kernel(self, spec: CountSpec, layout: BatchLayout) -> Launch:
        """Return a function that validates a batch and appends its scores, truth and weights to a row buffer."""

    def make_row_count_kernel(self, spec: CountSpec, layout: BatchLayout) -> Launch:
        """Return a function that counts an ungrouped batch into `RowCountOutputs`, both pooled and per row."""

    def make_calibration_kernel(self, spec: CountSpec, layout: BatchLayout) -> Launch:
        """Return a function that adds a batch's sums for `spec.calibration` to a `CounterBuffer`'s floats."""

    def count_spans(
        self,
        counter_buffer: CounterBuffer,
        grammar: Grammar,
        class_indices: ClassIndices,
        sentence_ends: Tensor | None,
        weight: Tensor | None,
        transaction: Transaction,
    ) -> None:
        """Count spans into `counter_buffer`.

        Sentence i has weight `weight[i]` and ends before token `sentence_ends[i]`. By default, each row is a sentence.
        """

    def try_count_span_rows(
        self,
        outputs: RowCountOutputs,
        grammar: Grammar,
        class_indices: ClassIndices,
        sentence_ends: Tensor | None,
        weight: Tensor | None,
        transaction: Transaction,
    ) -> bool | None:
        """Do the work of `span_rows.count_span_rows` and return True, if the back end has a fused kernel for it."""

    def try_count_pair(
        self,
        class_index_kernels: Sequence[Any],
        tensors_a: Tensors,
        tensors_b: Tensors,
        counter_buffers: Sequence[CounterBuffer],
        transaction: Transaction,
    ) -> bool | None:
        """Count the two models of a `Paired` and return True, if the back end has a fused kernel for it."""

    def score_rows(self, tp: Any, fp: Any, fn: Any, factors: Array, is_binary: bool, unit: int) -> Any:
        """Return the fixed-point sums that `results.per_sample` lists, for counts of shape (rows, classes).

        A row's score is that of the positive class if `is_binary`, or else the mean over the classes present in the
        row.
        """

    def add_mean(
        self, counter_buffer: CounterBuffer, values: Tensor, weight: Tensor | None, transaction: Transaction
    ) -> None:
        """Add the sum of `values` to counter 0, and their count or the sum of `weight` (same shape) to counter 1."""

    def find_mean_fast_path(
        self, inputs: Sequence[Any], mask: MeanMask | None, device: torch.device
    ) -> FastPath | None:
        """Return a fast path for a mean of similar `inputs` (values, weight, target), or None."""

    def sum_areas(self, scores: Tensor, truth: Tensor, weight: Tensor | None, max_fpr: float, may_wait: bool) -> Tensor:
        """Return each column's AP and ROC area, as `ranking.sum_areas` describes them."""


def get_backend_name(device: torch.device, adds_floats: bool = False) -> str:
    """Return the back end's name for `device`.

    Triton's atomics add floats in any order, so in deterministic mode `adds_floats` selects the portable back end.
    """
    name = os.environ.get("STREAMMETRICS_BACKEND") or _select_default_backend(device)
    if name not in BACKENDS or (name == "cpu" and device.type != "cpu"):
        raise ValueError(
            f"STREAMMETRICS_BACKEND={name} is not a valid back end for a tensor on {device}. "
            f"Unset it, or choose from {', '.join(BACKENDS)} (cpu requires CPU tensors)."
        )
    return "portable" if name == "cuda" and adds_floats and torch.are_deterministic_algorithms_enabled() else name


def select_backend(device: torch.device, adds_floats: bool = False) -> Backend:
    name = get_backend_name(device, adds_floats)
    if name == "cuda" and not os.environ.get("STREAMMETRICS_BACKEND"):
        return _get_guarded_backend(device)
    return cast(Backend, threads.import_module_once(f"{__name__}.{name}"))


def _get_guarded_backend(device: torch.device) -> Backend:
    return cast(Backend, threads.import_module_once(f"{__name__}.cuda.guard").get_backend(device))


def get_batch_converter(device: torch.device) -> Callable[[Tensor], Any]:
    """Return a converter of a batch's tensors: to arrays on the CPU back end, since NumPy has less call overhead."""
    return to_array if get_backend_name(device) == "cpu" else lambda tensor: tensor


def convert_for_ranking(table: Any) -> Any:
    """Return `table` as a tensor if its device ranks it, or as an array on the CPU back end or without float64."""
    device = get_device(table)
    is_ranked_on_device = get_backend_name(device) != "cpu" and get_widest_float(device) == torch.float64
    return to_tensor(table) if is_ranked_on_device else to_host_array(table)


def make_fast_path(launch: Launch, tensors: Tensors) -> BatchFastPath | None:
    """Return a fast path for batches like `tensors` of any size, or None if `launch` has none."""
    factory = getattr(launch, "get_fast_path", None)
    return factory(tensors) if factory else None


@cache
def _select_default_backend(device: torch.device) -> str:
    if device.type == "cpu":
        return "portable" if threads.import_module_once("numba").config.DISABLE_JIT else "cpu"
    if device.type != "cuda" or torch.version.hip:  # The kernels have not been checked on ROCm.
        return "portable"
    return _try_load_triton(device)


def _try_load_triton(device: torch.device) -> str:
    try:
        _get_guarded_backend(device)
    except Exception as error:  # Triton is missing or old, or lacks a name that the kernels import.
        message = f"Triton cannot run on {device}, so streammetrics uses slower torch operations: {error!r}"
        warnings.warn(message, stacklevel=1)
        return "portable"
    return "cuda"
