"""Updates without host synchronization: on accelerators, in CUDA graphs and under torch.compile."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import streammetrics as sm
from streammetrics import compat
from streammetrics.kernels.devices import get_summation_device, is_capturing, use_stream
from streammetrics.kernels.transaction import Transaction
from tests.gpu import move_batch, parametrize_device, require_gpu
from tests.helpers import assert_close, run_python, to_tensor
from tests.kinds import (
    ACCUMULATOR_FACTORIES,
    compute_score_list,
    make_update_arguments,
    make_updated_accumulator,
    update_with_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")


@pytest.mark.parametrize("architecture", [80, 90])
def test_triton_kernels_compile(architecture):
    pytest.importorskip("triton", minversion="3.6")
    assert (
        run_python("-m", "tests.kernels.triton_build", architecture, env={"TRITON_INTERPRET": "0"}).strip()
        == "18 kernels"
    )


@pytest.mark.parametrize("metric_kind", ACCUMULATOR_FACTORIES)
@pytest.mark.parametrize("weighted", [False, True])
def test_updates_require_no_host_sync(metric_kind, weighted):
    """Reading a meta tensor's values raises. A meta batch adds no counts, and does not affect later updates."""
    metric = ACCUMULATOR_FACTORIES[metric_kind]()
    for row_range in (range(20), range(20, 90)):
        arguments, keywords = make_update_arguments(metric_kind, row_range, weighted)
        metric.update(*[tensor.to("meta") for tensor in arguments[:-1] or arguments], *arguments[1:][-1:], **keywords)
    assert_close(compute_score_list(metric), compute_score_list(ACCUMULATOR_FACTORIES[metric_kind]()))
    assert_close(
        compute_score_list(update_with_rows(metric, metric_kind, range(30))),
        compute_score_list(make_updated_accumulator(metric_kind, range(30))),
    )


@pytest.mark.parametrize("name", ["F1Score", "MatthewsCorrCoef", "StatScores", "ConfusionMatrix", "AUROC"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_compat_forward_requires_no_host_sync(name, task):
    metric = getattr(compat, name)(task, num_classes=5, num_labels=5)
    assert metric(*move_batch("meta", *make_update_arguments(task, range(20)))[0]).is_meta


def test_portable_backend_does_not_require_float64(monkeypatch):
    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    monkeypatch.setenv("STREAMMETRICS_BACKEND", "portable")
    monkeypatch.setattr("streammetrics.kernels.portable.get_widest_float", lambda device: torch.float32)  # as on MPS
    metric, binned_metric = sm.Binary(scores="raw", threshold=1.5), sm.BinaryCurves(max_bytes=600)
    binned_metric.update(torch.linspace(0, 1, 200), torch.arange(200) % 2)
    assert not binned_metric.compute().exact
    with NoFloat64():
        binned_metric.update(to_tensor([0, 1]), to_tensor([0, 1]))
        metric.update(to_tensor([2, 2, 1]), to_tensor([1, 1, 1]))
    assert get_summation_device(torch.device("mps")) == torch.device("cpu")  # the device for weighted batches
    metric.update(to_tensor([2, 2, 1]), to_tensor([1, 1, 1]), weight=to_tensor([2.0**40, 2.0**-9, 3.0]))
    assert (metric.compute().tp, metric.compute().fn) == (2 + 2.0**40 + 2.0**-9, 4)


@parametrize_device
@pytest.mark.parametrize(
    ("metric_kind", "compiler"),
    [
        *((metric_kind, "aot_eager") for metric_kind in ACCUMULATOR_FACTORIES if "multilabel" not in metric_kind),
        ("multilabel", "inductor"),
    ],
)
def test_torch_compile_matches_eager(device, metric_kind, compiler):
    torch.compiler.reset()
    compile_counter = CompileCounterWithBackend(compiler)

    @torch.compile(fullgraph=True, backend=compile_counter)
    def run_step(metric, arguments, keywords):
        preds = arguments[0] * 1
        metric.update(preds, *arguments[1:], **keywords)
        return preds.sum()

    metric = ACCUMULATOR_FACTORIES[metric_kind]()
    for start, stop in ((0, 10), (10, 30), (30, 37), (37, 60)):
        arguments, keywords = move_batch(device, *make_update_arguments(metric_kind, range(start, stop), weighted=True))
        run_step(metric, [arguments[0].requires_grad_(), *arguments[1:]], keywords).backward()
    assert_close(
        compute_score_list(metric, reset=True),
        compute_score_list(make_updated_accumulator(metric_kind, range(60), True)),
    )
    for empty_metric in (metric, ACCUMULATOR_FACTORIES[metric_kind]()):
        run_step(empty_metric, arguments, keywords)
        assert_close(
            compute_score_list(empty_metric),
            compute_score_list(make_updated_accumulator(metric_kind, range(37, 60), True)),
        )
    assert compile_counter.frame_count == 2  # the second compilation has a dynamic batch size


def test_compiled_updates_defer_invalid_sample_errors():
    metric, compat_metric = sm.Binary(), compat.BinaryRecall()
    compiled_step = torch.compile(
        lambda y_pred, y_true: (metric.update(y_pred, y_true), compat_metric.update(y_pred, y_true)),
        fullgraph=True,
        backend="aot_eager",
    )
    compiled_step(to_tensor([0.9, 0.1, 0.3]), to_tensor([1, 1, 7]))
    with pytest.raises(sm.InvalidSamplesError, match="1 had a target") as exc_info:
        metric.compute()
    assert exc_info.value.result.recall() == 0.5
    with pytest.raises(sm.InvalidSamplesError):
        compat_metric.compute()


def test_unknown_backend_name_raises(monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_BACKEND", "fast")
    with pytest.raises(ValueError, match="STREAMMETRICS_BACKEND=fast"):
        sm.Binary().update([1], [1])


@require_gpu
def test_cuda_selects_triton_backend():
    pytest.importorskip("triton", minversion="3.6")
    assert sm.kernels.get_backend_name(torch.device("cuda", 0)) == "cuda"


@require_gpu
@pytest.mark.parametrize("metric_kind", ACCUMULATOR_FACTORIES)
def test_updates_across_devices_and_streams(metric_kind):
    metric, side_stream = make_updated_accumulator(metric_kind, range(10)), torch.cuda.Stream()
    arguments, keywords = make_update_arguments(metric_kind, range(10, 20))
    metric.update(arguments[0].cuda(), *arguments[1:], **keywords)
    with torch.cuda.stream(side_stream):
        arguments, keywords = move_batch("cuda", *make_update_arguments(metric_kind, range(20, 50)))
        torch.cuda._sleep(10**8)
        metric.update(*arguments, **keywords)
    assert_close(
        compute_score_list(update_with_rows(metric, metric_kind, range(50, 60))),
        compute_score_list(make_updated_accumulator(metric_kind, range(60))),
        1e-6,
    )


@require_gpu
@pytest.mark.parametrize("metric_kind", ["binary", "no matrix", "grouped multilabel", "spans", "paired"])
def test_cuda_graph_replay_updates_counts(metric_kind):
    metric, graph = ACCUMULATOR_FACTORIES[metric_kind](), torch.cuda.CUDAGraph()
    static_inputs, keywords = move_batch("cuda", *make_update_arguments(metric_kind, range(30)))
    metric.update(*static_inputs, **keywords)
    with torch.cuda.graph(graph):
        metric.update(*static_inputs, **keywords)
    metric.reset()
    for start in (0, 30):
        for static_input, new_input in zip(
            static_inputs, make_update_arguments(metric_kind, range(start, start + 30))[0], strict=True
        ):
            static_input.copy_(new_input)
        graph.replay()
    assert_close(compute_score_list(metric), compute_score_list(make_updated_accumulator(metric_kind, range(60))))


@require_gpu
def test_offsets_beyond_32_bits():
    scores = torch.zeros(9000, 250_000, dtype=torch.bfloat16, device="cuda")
    target = torch.arange(9000, device="cuda") * 27
    metric = sm.Multiclass(250_000)
    metric.update(scores.scatter_(1, target[:, None], 1), target)
    assert metric.compute().accuracy() == 1


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_replicated_dtensors_and_async_collective_tensors_are_accepted():
    assert run_python("-m", "tests.inputs.wrapped_tensors").split() == ["24", "1.0"]


def test_rocm_selects_portable_backend(monkeypatch):
    monkeypatch.delenv("STREAMMETRICS_BACKEND", raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert sm.kernels.get_backend_name(torch.device("cuda", 99)) == "portable"  # The choice is cached for each device.


def test_streams_need_not_be_context_managers(monkeypatch):
    """In torch 2.6, streams are not context managers."""
    default_stream, side_stream = (
        SimpleNamespace(device=torch.device("cpu"), name=name) for name in ("default", "side")
    )
    stream_history = [default_stream]
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream_history[-1])
    monkeypatch.setattr(torch.accelerator, "set_stream", stream_history.append)
    monkeypatch.setattr(torch.cpu, "device", nullcontext, raising=False)
    with use_stream(side_stream):
        assert stream_history == [default_stream, side_stream]
    assert stream_history == [default_stream, side_stream, default_stream]


@require_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_capture_status_is_checked_per_device():
    first_device, second_device = torch.device("cuda", 0), torch.device("cuda", 1)
    counter, stream = torch.zeros(1, device=second_device), torch.cuda.Stream(second_device)
    with torch.cuda.device(second_device), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        counter.add_(1)
        assert (is_capturing(first_device), is_capturing(second_device)) == (False, True)
        with torch.cuda.device(first_device):
            assert (is_capturing(first_device), is_capturing(second_device)) == (False, True)


@pytest.mark.parametrize("backend_name", ["cpu", "portable"])
def test_transaction_operations_are_c_functions(monkeypatch, backend_name):
    """A signal handler could run inside a Python operation, and leave the transaction partly committed."""
    monkeypatch.setenv("STREAMMETRICS_BACKEND", backend_name)
    commit, functions = Transaction.commit, []

    def record_operations(transaction):
        functions.extend(operation.func for operation in transaction._operations)
        commit(transaction)

    monkeypatch.setattr(Transaction, "commit", record_operations)
    for metric_kind in ACCUMULATOR_FACTORIES:
        make_updated_accumulator(metric_kind, range(30)).reset()
    assert functions and not [function for function in functions if hasattr(function, "__code__")]


@require_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("metric_kind", ACCUMULATOR_FACTORIES)
def test_batch_on_non_current_gpu(metric_kind):
    metric, (arguments, keywords) = (
        ACCUMULATOR_FACTORIES[metric_kind](),
        move_batch("cuda:1", *make_update_arguments(metric_kind, range(30))),
    )
    metric.update(*arguments, **keywords)
    assert torch.cuda.current_device() == 0
    assert_close(compute_score_list(metric), compute_score_list(make_updated_accumulator(metric_kind, range(30))), 1e-6)
