"""Tests that need a physical GPU: races, large inputs, streams, graphs and modes. Some also run on the CPU."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch.nn.functional import cross_entropy

import streammetrics as sm
from streammetrics import compat
from tests.gpu import NEEDS_GPU, move_batch, parametrize_device, require_gpu
from tests.helpers import ROOT, assert_close, run_python
from tests.kinds import ACCUMULATOR_FACTORIES, compute_score_list, make_update_arguments, make_updated_accumulator

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")

SPLIT_ROWS_SCRIPT = """
import torch, streammetrics as sm
classes, labels = sm.Multiclass(8003, top_k=2), sm.Multilabel(8003, scores="logits", per_sample=True)
for row_count in (3, 3, 3, 5):
    scores = torch.randn(row_count, 8003, device="cuda")
    classes.update(scores, scores.argmax(1))
    labels.update(scores, scores > 0)
assert classes.compute().accuracy() == labels.compute().f1("samples") == 1
"""


@require_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_split_rows_pass_compute_sanitizer(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--report-api-errors=no", sys.executable]
    # Without torch's caching allocator, the sanitizer checks the bounds of each tensor.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    completed_process = subprocess.run(
        [*command, "-c", SPLIT_ROWS_SCRIPT], env=environment, capture_output=True, text=True
    )
    if "Device not supported" in completed_process.stdout:
        pytest.skip("compute-sanitizer cannot attach to this device")
    assert completed_process.returncode == 0, completed_process.stdout[-3000:] + completed_process.stderr[-3000:]


def make_scores(shape, dtype, device):
    """Return scores with ties from rounding, and targets of which about half equal the argmax."""
    scores = torch.randn(shape, dtype=dtype, device=device)
    target = scores.argmax(1)
    return scores, target.where(torch.rand(target.shape, device=device) < 0.5, target.roll(1))


def make_label_maps(class_count, dtype, device):
    target = torch.randint(class_count, (8, 512, 1024), dtype=dtype, device=device).sort().values
    return target.roll(3), target


LARGE_INPUTS = {
    "language model": (128_256, lambda device: make_scores((8192, 128_256), torch.bfloat16, device)),
    "few long rows": (150_000, lambda device: make_scores((32, 150_000), torch.float32, device)),
    "segmentation": (19, lambda device: make_scores((4, 19, 512, 1024), torch.float16, device)),
    "channels last": (19, lambda device: make_scores((4, 19, 512, 1024), torch.float16, device)),
    "label maps": (19, lambda device: make_label_maps(19, torch.uint8, device)),
    "label maps of many classes": (150, lambda device: make_label_maps(150, torch.int64, device)),
    "binary": (0, lambda device: (torch.rand(2**24, device=device), torch.rand(2**24, device=device) < 0.1)),
}


@require_gpu
@pytest.mark.parametrize("name", LARGE_INPUTS)
def test_large_inputs_match_cpu_counters_repeatably(name):
    torch.manual_seed(0)
    class_count, make_inputs = LARGE_INPUTS[name]
    preds, target = make_inputs("cuda")
    preds = preds.contiguous(memory_format=torch.channels_last) if name == "channels last" else preds
    device_metric, cpu_metric = (sm.Multiclass(class_count) if class_count else sm.Binary() for _ in range(2))
    cpu_metric.update(preds.cpu(), target.cpu())
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        allocated_bytes = torch.cuda.memory_allocated()
        device_metric.update(preds, target)
        assert torch.cuda.max_memory_allocated() - allocated_bytes < 2**23  # the counters, and scratch memory
        np.testing.assert_array_equal(
            device_metric.compute(reset=True)._counters.body, cpu_metric.compute()._counters.body
        )


@require_gpu
@pytest.mark.parametrize("shape", [(20_000_000,), (50_000, 1000)])
def test_large_curves_match_cpu(shape):
    torch.manual_seed(0)
    target = torch.rand(shape, device="cuda") < (0.3 if len(shape) == 1 else 0.002)
    scores, areas = torch.randn(shape, device="cuda") + target, []
    for device in ("cuda", "cpu"):
        metric = sm.BinaryCurves(scores="raw") if len(shape) == 1 else sm.MultilabelCurves(shape[1], scores="raw")
        metric.update(scores.to(device), target.to(device))
        result = metric.compute()
        threshold = result.best_threshold(label=None if len(shape) == 1 else 0)
        areas.append(np.r_[result.auroc(None), result.average_precision(None), threshold])
    assert_close(*areas)


@pytest.mark.parametrize(
    ("backend_name", "device", "world_size"),
    [
        ("gloo", "cpu", 2),
        pytest.param("gloo", "cuda", 3, marks=NEEDS_GPU),
        pytest.param("nccl", "cuda", 1, marks=NEEDS_GPU),
    ],
)
def test_distributed_sync_of_tensor_backed_rows(tmp_path, backend_name, device, world_size):
    environment = {"STREAMMETRICS_BACKEND": "portable" if device == "cpu" else "", "NCCL_SOCKET_IFNAME": "lo"}

    def run_rank(rank):
        return run_python(
            "-m", "tests.kernels.gpu_ranks", backend_name, device, tmp_path, rank, world_size, env=environment
        )

    with ThreadPoolExecutor(world_size) as pool:
        assert len(list(pool.map(run_rank, range(world_size)))) == world_size


@contextmanager
def enable_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


MODES = {
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "default device": torch.device,
    "deterministic": lambda device: enable_deterministic_mode(),
}
MODE_KINDS = ["multilabel", "window", "plain collection", "grouped multiclass curves", "multiclass calibration"]
MODE_KINDS += ["paired", "cases of spans"]


@parametrize_device
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("weighted", [False, True])
def test_torch_modes_do_not_change_results(device, mode, weighted):
    for metric_kind in MODE_KINDS:
        metric, expected = (
            ACCUMULATOR_FACTORIES[metric_kind](),
            compute_score_list(make_updated_accumulator(metric_kind, range(100), weighted)),
        )
        for start in range(0, 100, 20):
            arguments, keywords = move_batch(
                device, *make_update_arguments(metric_kind, range(start, start + 20), weighted)
            )
            with MODES[mode](device) if start != 60 else nullcontext():
                metric.update(*arguments, **keywords)
        with MODES[mode](device):
            assert_close(compute_score_list(metric, reset=True), expected, 1e-6)


@parametrize_device
def test_float_sums_are_reproducible_in_deterministic_mode(device):
    torch.manual_seed(0)
    scores, target = make_scores((200_000, 5), torch.float32, device)
    weight, results = torch.rand(len(target), device=device, dtype=torch.float64), set()
    members = {"class": sm.Multiclass(5), "loss": sm.Mean(), "curves": sm.MulticlassCurves(5, scores="raw")}
    collection = sm.Collection(members | {"calibration": sm.MulticlassCalibration(5, scores="logits")})
    with enable_deterministic_mode():
        for _ in range(5):
            collection.update(scores, target, weight=weight, loss=weight.log())
            results.add(tuple(compute_score_list(collection, reset=True)))
    assert len(results) == 1


def make_collection():
    return sm.Collection({"class": sm.Multiclass(5), "loss": sm.Mean()})


@require_gpu
def test_compiled_step_with_cuda_graphs():
    collection, reference_collection, model = make_collection(), make_collection(), torch.nn.Linear(8, 5).cuda()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def run_step(inputs, target):
        scores = model(inputs)
        collection.update(scores, target, loss=cross_entropy(scores, target))
        return scores

    with torch.no_grad():
        for _ in range(6):
            target = torch.randint(5, (32,), device="cuda")
            scores = run_step(torch.randn(32, 8, device="cuda"), target).cpu()
            reference_collection.update(scores, target.cpu(), loss=cross_entropy(scores, target.cpu()))
    assert_close(compute_score_list(collection), compute_score_list(reference_collection), 1e-6)


@require_gpu
@pytest.mark.parametrize("shares_stream", [False, True])
def test_reset_of_captured_collection_during_replay_on_other_stream(shares_stream):
    collection, graph, stream = make_collection(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    (scores, target), loss = make_scores((64, 5), torch.float32, "cuda"), torch.full((), 2.0, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream) if shares_stream else nullcontext():
        for _ in range(4):
            collection.update(scores, target, loss=loss)
    with torch.cuda.graph(graph, stream=stream):
        collection.update(scores, target, loss=loss)
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            graph.replay()
        collection.reset()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            graph.replay()
        result = collection.compute()
        assert (result["class"].n, result["loss"].n, result["loss"].mean()) == (64, 64, 2)


@require_gpu
def test_compute_does_not_synchronize_unrelated_stream():
    metric, prefetch_stream = sm.Multiclass(5), torch.cuda.Stream()
    metric.update(*make_scores((64, 5), torch.float32, "cuda"))
    metric.compute()
    with torch.cuda.stream(prefetch_stream):
        torch.cuda._sleep(5 * 10**9)
    assert metric.compute().n == 64 and not prefetch_stream.query()


@require_gpu
def test_fast_paths_across_streams_and_threads():
    collection, (scores, target) = make_collection(), make_scores((64, 5), torch.float32, "cuda")
    torch.cuda.synchronize()

    def update_on_stream(index):
        with torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
            for _ in range(50):
                collection.update(scores, target, loss=1.0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_on_stream, range(8)))
    assert collection.compute()["class"].n == collection.compute()["loss"].n == 8 * 50 * 64


@parametrize_device
def test_lightning_logs_steps_and_epochs_in_mixed_precision(device):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.steps = torch.nn.Linear(8, 5), []
            self.metrics = compat.MetricCollection(
                {"f1": compat.MulticlassF1Score(5), "auc": compat.MulticlassAUROC(5)}
            )
            self.recall = compat.MulticlassRecall(5)

        def training_step(self, batch):
            scores, target = self.model(batch[0]), batch[1]
            self.metrics(scores, target)
            self.steps.append((scores.argmax(1).cpu(), target.cpu(), self.recall(scores, target)))
            self.log_dict({"recall": self.recall, **self.metrics}, on_step=True, on_epoch=True)
            return cross_entropy(scores, target)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    torch.manual_seed(0)
    dataset, module = torch.utils.data.TensorDataset(torch.randn(200, 8), torch.randint(5, (200,))), Module()
    trainer_options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator=device, devices=1, precision="bf16-mixed", max_epochs=1, **trainer_options)
    trainer.fit(module, torch.utils.data.DataLoader(dataset, 32))
    for predicted, target, recall in module.steps:
        assert_close(recall.item(), sk.recall_score(target, predicted, average="macro", zero_division=0), 1e-6)
    predicted, target = (torch.cat([step[index] for step in module.steps]) for index in range(2))
    assert_close(trainer.callback_metrics["f1_epoch"].item(), sk.f1_score(target, predicted, average="macro"), 1e-6)
