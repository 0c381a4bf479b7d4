"""If a Triton version breaks a kernel, the guard warns once and falls back, so the counts stay correct.

Without a GPU the kernels run on CPU tensors, in Triton's interpreter or in the simulator.
"""

import warnings

import pytest

from streammetrics import compat, kernels
from tests.gpu import DEVICE, HAS_GPU, NEEDS_DRIVER, move_batch
from tests.helpers import assert_close, run_python
from tests.kinds import ACCUMULATOR_FACTORIES, compute_score_list, make_update_arguments

guard = pytest.importorskip("streammetrics.kernels.cuda.guard")
cuda, probing = guard.cuda, guard.probing
pytestmark = [pytest.mark.filterwarnings("ignore:The scores were binned"), *[pytest.mark.gpu] * HAS_GPU]
# Together these cover every kernel family, and the queues that otherwise only compiled kernels fill.
CHECKED_KINDS = [
    "multilabel",
    "binary bins",
    "grouped multiclass curves",
    "window of binary curves",
    "multiclass calibration",
    "paired multilabel",
    "spans",
    "cases",
    "cases of spans",
    "mean",
]


@pytest.fixture(autouse=True)
def use_new_guard(monkeypatch):
    monkeypatch.delenv("STREAMMETRICS_BACKEND", raising=False)
    monkeypatch.setattr(kernels, "_select_default_backend", lambda device: "cuda" if device == DEVICE else "cpu")
    # Metric definitions are interned, so their cached plans would outlive the guard.
    for name in ("_intern_by_arguments", "_intern_by_settings"):
        monkeypatch.setattr(f"streammetrics.core.definition.{name}", lambda build, _, *arguments: build(*arguments))
    guard.get_backend.cache_clear()
    yield
    guard.get_backend.cache_clear()


def compute_kind_scores(metric_kind):
    metric = ACCUMULATOR_FACTORIES[metric_kind]()
    for start in (0, 10):
        arguments, keywords = move_batch(DEVICE, *make_update_arguments(metric_kind, range(start, start + 10)))
        metric.update(*arguments, **keywords)
    return compute_score_list(metric)


def compare_with_portable_backend(compute_scores):
    """Assert that `compute_scores()` matches the portable back end, and return the guard's warning messages."""
    with warnings.catch_warnings(record=True) as warning_records:
        warnings.simplefilter("always")
        actual = compute_scores()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMMETRICS_BACKEND", "portable")
        assert_close(actual, compute_scores(), 1e-6)
    return [str(warning.message) for warning in warning_records if "Triton" in str(warning.message)]


@pytest.mark.parametrize("metric_kind", CHECKED_KINDS)
def test_correct_kernels_pass_self_checks(metric_kind):
    assert compare_with_portable_backend(lambda: compute_kind_scores(metric_kind)) == []
    assert set(guard.get_backend(DEVICE)._is_usable.values()) == {True}


@pytest.mark.parametrize("metric_kind", CHECKED_KINDS)
def test_compilation_failure_after_self_check_falls_back(monkeypatch, metric_kind):
    monkeypatch.setattr(probing, "check_family", lambda family, device: None)
    monkeypatch.setattr(cuda.launching, "compile_kernel", None)
    for name in ("_compile_variant", "compile_plain_kernel"):
        monkeypatch.setattr(cuda.launching, name, getattr(cuda.launching, name).__wrapped__)
    messages = compare_with_portable_backend(lambda: compute_kind_scores(metric_kind))
    assert messages and all("CompilationError" in message for message in messages)


def test_only_the_incorrect_kernel_falls_back(monkeypatch):
    def skip_last_sentence(kernel, program_count, device, *arguments):
        if kernel is cuda.spans.count_spans:
            arguments = *arguments[:5], arguments[5] - 1, *arguments[6:]
        return cuda.launching.make_plain_call(kernel, program_count, device, *arguments)

    monkeypatch.setattr(cuda, "make_plain_call", skip_last_sentence)
    [message] = compare_with_portable_backend(lambda: compute_kind_scores("spans"))
    assert "count_spans" in message and "miscounted" in message
    usable_by_kernel = {family.kernel: is_usable for family, is_usable in guard.get_backend(DEVICE)._is_usable.items()}
    assert usable_by_kernel == {"make_class_index_kernel": True, "count_spans": False}


def test_self_checks_are_skipped_during_graph_capture(monkeypatch):
    monkeypatch.setattr(guard, "is_capturing", lambda device: True)
    assert compare_with_portable_backend(lambda: compute_kind_scores("mean")) == []
    assert not guard.get_backend(DEVICE)._is_usable


def compute_forward_scores():
    metric, (arguments, _) = (
        compat.MulticlassRecall(5),
        move_batch(DEVICE, *make_update_arguments("multiclass", range(30))),
    )
    return [metric(*arguments).item() for _ in range(5)] + [metric.compute().item()]


@NEEDS_DRIVER[0]
@NEEDS_DRIVER[1]
@pytest.mark.parametrize("broken_kernel", [None, "fast launch of make_count_kernel", "finish_step"])
def test_fast_launch_and_scoring_kernel_are_self_checked(monkeypatch, broken_kernel):
    from streammetrics.kernels.cuda import fast_path, fast_steps

    if broken_kernel == "finish_step":
        monkeypatch.setattr(fast_steps.FusedStep, "_build_kernel", lambda *arguments: 1 / 0)
    elif broken_kernel:
        monkeypatch.setattr(fast_path.KernelFastPath, "launch_batch", lambda *arguments: None)
    assert [broken_kernel in message for message in compare_with_portable_backend(compute_forward_scores)] == [
        True
    ] * bool(broken_kernel)
    assert broken_kernel or guard.get_backend(DEVICE)._is_usable[probing.Family("finish_step")]


def test_missing_triton_private_attribute_falls_back():
    script = """
import warnings, torch, triton, streammetrics as sm
del triton.runtime.driver
sm.kernels._select_default_backend = sm.kernels._try_load_triton
warnings.simplefilter("always", UserWarning)
warnings.showwarning = lambda message, *_: print("fails in make_count_kernel" in str(message))
metric = sm.Multiclass(3)
for _ in range(3):
    metric.update(torch.tensor([0, 1, 2, 0]), torch.tensor([0, 1, 2, 2]))
print(metric.compute().n, metric.compute().accuracy())
"""
    assert run_python("-c", script, env={"TRITON_INTERPRET": "0", "STREAMMETRICS_BACKEND": ""}).split() == [
        "True",
        "12",
        "0.75",
    ]
