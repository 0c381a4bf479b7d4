"""The host's time for each call on a GPU, as a multiple of one plain Triton launch, on small batches."""

import statistics
import time

import torch
import triton

import streammetrics as sm
from benchmarks.jobs import make_four_metrics, make_validation_collection
from benchmarks.timing import ROUND_COUNT, format_microseconds, print_table
from benchmarks.updates import make_logits, make_probabilities
from streammetrics import compat

CALLS_PER_ROUND = 200  # too few to fill the stream's queue, so the host never blocks


@triton.jit
def run_empty_kernel(first_pointer, second_pointer, element_count):
    pass


def make_calls(device, rng):
    """Yield a name, a metric, and a function that updates the metric with one batch."""
    row_count, class_count = int(rng.integers(100, 400)), int(rng.integers(5, 20))
    multiclass_batch, binary_batch = (
        make_logits(row_count, class_count, device=device)[3:],
        make_probabilities(row_count, device=device)[3:],
    )
    multilabel_batch, groups = (
        make_probabilities(row_count, class_count, device=device)[3:],
        torch.randint(9, (row_count,), device=device),
    )
    losses, loss = torch.rand(row_count, device=device), torch.rand((), device=device)
    collections = [compat.MetricCollection(make_four_metrics(compat, class_count)) for _ in range(2)]
    readme_collection = sm.Collection({"class": sm.Multiclass(class_count), "loss": sm.Mean()})
    for name, metric, arguments, keywords in (
        ("Multiclass", sm.Multiclass(class_count), multiclass_batch, {}),
        ("Window of it", sm.Window(sm.Multiclass(class_count), 50), multiclass_batch, {}),
        ("Mean of a scalar", sm.Mean(), [loss], {}),
        ("BinaryCurves", sm.BinaryCurves(), binary_batch, {}),
        ("compat BinaryAUROC", compat.BinaryAUROC(), binary_batch, {}),
        ("Collection of a classifier and a loss", readme_collection, multiclass_batch, {"loss": losses}),
        (
            "the same with curves and calibration",
            make_validation_collection(class_count),
            multiclass_batch,
            {"loss": losses},
        ),
        ("compat MetricCollection of four", collections[0], multiclass_batch, {}),
        ("forward of that collection", collections[1], multiclass_batch, {}),
        ("forward of compat MulticlassF1Score", compat.MulticlassF1Score(class_count), multiclass_batch, {}),
        ("Grouped curves", sm.Grouped(sm.BinaryCurves(), 9), binary_batch, {"groups": groups}),
        ("Multilabel(per_sample=True)", sm.Multilabel(class_count, per_sample=True), multilabel_batch, {}),
    ):
        method = metric if name.startswith("forward") else metric.update
        yield name, metric, lambda: method(*arguments, **keywords)


def measure_host_seconds(call, device):
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        call()
    return (time.perf_counter() - start) / CALLS_PER_ROUND


def main(device, rng):
    tensor, rows = torch.zeros(8, device=device), []
    for name, metric, call in make_calls(device, rng):
        seconds = []
        for _ in range(1 + ROUND_COUNT):
            metric.reset()
            seconds.append(
                [
                    measure_host_seconds(function, device)
                    for function in (call, lambda: run_empty_kernel[(1,)](tensor, tensor, 8))
                ]
            )
        own_seconds, launch_seconds = map(statistics.median, zip(*seconds[1:], strict=True))
        rows.append([name, format_microseconds(own_seconds), f"{own_seconds / launch_seconds:.2f}"])
    print_table("The host's time", ["update() of", "µs", "Triton launches' worth"], rows)
