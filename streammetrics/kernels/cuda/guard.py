"""Wraps the CUDA back end, and falls back to the portable one for any kernel family that fails."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
import triton

from streammetrics.kernels import cuda, make_fast_path, portable
from streammetrics.kernels.cuda import probing
from streammetrics.kernels.cuda.compiling import CompilationError
from streammetrics.kernels.cuda.launching import is_device_current
from streammetrics.kernels.cuda.probing import Family
from streammetrics.kernels.devices import is_capturing
from streammetrics.kernels.spec import BatchFastPath, BatchLayout, CountSpec, Tensors
from streammetrics.kernels.threads import LOAD_LOCK
from streammetrics.kernels.transaction import Transaction


class GuardedBackend:
    """The `Backend` of one GPU. It checks each family of kernels at its first use."""

    FUSES_ROW_SCORES, score_rows = cuda.FUSES_ROW_SCORES, staticmethod(cuda.score_rows)

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_usable = device, dict[Family, bool]()
        for name in (
            "make_count_kernel",
            "make_class_index_kernel",
            "make_score_append_kernel",
            "make_row_count_kernel",
            "make_calibration_kernel",
        ):
            setattr(self, name, partial(GuardedKernel, self, name))
        for name in ("count_spans", "try_count_span_rows", "add_mean", "sum_areas"):
            setattr(self, name, partial(self.run_guarded, Family(name), getattr(cuda, name), getattr(portable, name)))

    def try_count_pair(self, deciders: Sequence[Any], *arguments: Any) -> Any:
        if not all(isinstance(decider, GuardedKernel) for decider in deciders):
            return False
        family = deciders[1].family._replace(kernel="try_count_pair")
        return self.run_guarded(
            family,
            lambda: cuda.try_count_pair([decider.triton_kernel for decider in deciders], *arguments),
            portable.decline_call,
        )

    def find_mean_fast_path(self, *arguments: Any) -> Any:
        return self.find_fast_path(Family("add_mean"), cuda.find_mean_fast_path, *arguments)

    def find_fast_path(self, family: Family, find_function: Callable[..., Any], *arguments: Any) -> Any:
        """Return a fast path, or None, in which case Triton's launcher is used."""
        if not (self._is_usable.get(family) and is_device_current(self.device)):
            return None
        return self.run_guarded(family._replace(is_fast_launch=True), find_function, portable.decline_call, *arguments)

    def run_guarded(
        self,
        family: Family,
        triton_function: Callable[..., Any],
        fallback: Callable[..., Any],
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Call `triton_function` if `family` is usable, and otherwise `fallback`.

        `triton_function` must compile its kernels before it has any side effect other than reserving rows.
        """
        if self._is_usable.get(family) or self._check_family(family):
            transaction = arguments[-1] if arguments and type(arguments[-1]) is Transaction else None
            reservations = transaction.reserved_rows.copy() if transaction else {}
            try:
                return triton_function(*arguments, **keywords)
            # Raised by a variant whose dtype or layout differs from the probe's.
            except CompilationError as error:
                self._disable_family(family, error)
                if transaction:
                    transaction.reserved_rows = reservations
        return fallback(*arguments, **keywords)

    def _check_family(self, family: Family) -> bool:
        # The probe synchronizes, which is illegal during graph capture.
        if family not in self._is_usable and not is_capturing(self.device):
            with LOAD_LOCK:
                try:
                    probing.check_family(family, self.device)
                # A missing C compiler, an old GPU and an API change raise different types.
                except Exception as error:
                    self._disable_family(family, error)
                self._is_usable.setdefault(family, True)
        return self._is_usable.get(family, False)

    def _disable_family(self, family: Family, error: Exception) -> None:
        self._is_usable[family] = False
        message = (
            f"Triton {triton.__version__} fails in {family} on {self.device}, so streammetrics uses a slower fallback"
        )
        warnings.warn(f"{message}: {error!r}", stacklevel=1)


class GuardedKernel:
    """A guarded kernel, built by the `Backend` factory called `name`."""

    def __init__(self, backend: GuardedBackend, name: str, spec: CountSpec, layout: BatchLayout) -> None:
        self._backend, self._spec, self._layout = backend, spec, layout
        task = "multilabel" if spec.columns else "binary" if spec.threshold_spec else "multiclass"
        self.family = Family(name, task, spec.bins, spec.row_factors)
        self._fallback = getattr(portable, name)(spec, layout)

    @cached_property
    def triton_kernel(self) -> Any:
        return getattr(cuda, self.family.kernel)(self._spec, self._layout)

    def _run_on_triton(self, *arguments: Any) -> Any:
        return self.triton_kernel(*arguments)  # It is built only after its family passes the probe.

    def __call__(self, *arguments: Any) -> Any:
        return self._backend.run_guarded(self.family, self._run_on_triton, self._fallback, *arguments)

    def get_fast_path(self, tensors: Tensors) -> BatchFastPath | None:
        if self.family.kernel in ("make_class_index_kernel", "make_row_count_kernel"):
            return None
        fast_path = self._backend.find_fast_path(self.family, lambda: make_fast_path(self.triton_kernel, tensors))
        if fast_path:
            fast_path.guard_scoring = partial(self._backend.run_guarded, Family("finish_step"))
        return fast_path  # type: ignore[no-any-return]


@cache
def get_backend(device: torch.device) -> GuardedBackend:
    probing.check_version()
    return GuardedBackend(device)
