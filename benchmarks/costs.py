"""Benchmarks with no peer or with a special setup: start-up, scaling, memory, training steps and synchronization."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings

import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics import classification as tm

import streammetrics as sm
from benchmarks.jobs import make_peer_validation_metrics, make_validation_collection
from benchmarks.peers import make_f1_metrics
from benchmarks.timing import check_agreement, format_microseconds, format_ratio, print_table, time_interleaved
from benchmarks.updates import make_label_pairs, make_logits, make_probabilities

START_UP_SCRIPT = """
import sys, time, torch
preds, target = torch.randn(256, 10, device=sys.argv[1]), torch.randint(10, (256,), device=sys.argv[1])
times = [time.perf_counter()]
import streammetrics as sm
for _ in range(2):
    times.append(time.perf_counter())
    sm.Multiclass(10).update(preds, target)
times.append(time.perf_counter())
print(*(end - start for start, end in zip(times, times[1:])))
"""


def measure_start_up(device):
    with tempfile.TemporaryDirectory() as cache_directory:
        env = os.environ | {
            "NUMBA_CACHE_DIR": cache_directory,
            "TRITON_CACHE_DIR": cache_directory,
            "PYTHONDONTWRITEBYTECODE": "",
        }
        command = [sys.executable, "-c", START_UP_SCRIPT, device]
        cold_seconds, warm_seconds = (
            [*map(float, subprocess.check_output(command, env=env).split())] for _ in range(2)
        )
    yield "import, after torch", f"{warm_seconds[0] * 1000:.0f} ms"
    yield "first and second update, cold cache", f"{cold_seconds[1]:.2f} s, {cold_seconds[2]:.2f} s"
    yield "first and second update, warm cache", f"{warm_seconds[1]:.2f} s, {warm_seconds[2]:.2f} s"


def measure_scaling(device):
    for make_input, row_count in (
        (lambda sample_count: make_logits(sample_count, 1000), 30_000),
        (lambda sample_count: make_label_pairs(sample_count, 10), 8 * 10**6),
        (make_probabilities, 10**7),
    ):
        small = make_input(row_count)
        large, metric = [tensor.repeat(10, *[1] * (tensor.ndim - 1)) for tensor in small[3:]], small.make_accumulator()
        timings = time_interleaved({1: lambda: metric.update(*small[3:]), 10: lambda: metric.update(*large)})
        yield f"ten times {small.name}", f"{timings[10] / timings[1]:.1f} times as long"
    inputs, groups = make_logits(100_000, 10), torch.randint(1000, (100_000,))
    for case in (inputs, make_label_pairs(100_000, 10)):
        ungrouped, grouped = case.make_accumulator(), sm.Grouped(case.make_accumulator(), 1000)
        timings = time_interleaved(
            {1: lambda: ungrouped.update(*case[3:]), 1000: lambda: grouped.update(*case[3:], groups=groups)}
        )
        yield f"1,000 groups, {case.name}", f"{timings[1000] / timings[1]:.1f} times ungrouped"
    inputs = make_logits(256, 10)
    short_window, long_window = (sm.Window(inputs.make_accumulator(), length) for length in (2, 10_000))
    timings = time_interleaved(
        {2: lambda: short_window.update(*inputs[3:]), 10_000: lambda: long_window.update(*inputs[3:])}
    )
    yield "update of a window of 10,000", f"{timings[10_000] / timings[2]:.1f} times one of 2"
    volumes = make_logits(2, 5, 96, 96, 96)
    pooled, by_case = volumes.make_accumulator(), sm.PerCase(volumes.make_accumulator())
    timings = time_interleaved({1: lambda: pooled.update(*volumes[3:]), 2: lambda: by_case.update(*volumes[3:])})
    yield f"PerCase, {volumes.name}", f"{timings[2] / timings[1]:.2f} times pooled"
    inputs_a, inputs_b, paired = (
        make_label_pairs(50_000, 256),
        make_label_pairs(50_000, 256),
        sm.Paired(sm.Multiclass(256)),
    )
    paired.update(
        inputs_a.preds, torch.where(inputs_b.preds == inputs_b.target, inputs_a.target, inputs_b.preds), inputs_a.target
    )
    yield "printing a Paired result of 256 classes", f"{time_interleaved({1: lambda: str(paired.compute())})[1]:.2f} s"


def measure_memory(device):
    metric, batch, max_state_bytes = sm.BinaryCurves(), make_probabilities(10**6)[3:], 0
    for millions in range(1, 101):
        metric.update(*batch)
        max_state_bytes = max(
            max_state_bytes,
            sum(table.nbytes for chunk in metric._local_states[0].store.chunks for table in chunk.tables),
        )
        if millions in {1, 53, 100}:
            tracemalloc.start()
            result = metric.compute()
            result.average_precision()
            peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            if millions > 1:  # the first loads the compiled code
                yield (
                    f"AP of {millions}M scores, {'exact' if result.exact else 'binned'}",
                    f"{peak_mib:,.0f} MiB more at the peak",
                )
    yield "most state over those 100M scores", f"{max_state_bytes / 2**20:.1f} MiB of 256"


def measure_training_step(device):
    """Each update follows a real forward and backward pass, so caches are cold and torch's threads spin."""
    for row_count, class_count in ((256, 10), (256, 1000)):
        model = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, class_count))
        optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01)
        features, target = (
            torch.randn(row_count, 1024, device=device),
            torch.randint(class_count, (row_count,), device=device),
        )
        metrics = {"ours": sm.Multiclass(class_count)} | make_f1_metrics("multiclass", class_count, device)
        timings = {name: [] for name in metrics}
        for _ in range(60):
            for name, metric in metrics.items():
                scores = model(features)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores, target).backward()
                optimizer.step()
                start = time.perf_counter()
                metric.update(scores, target)
                timings[name].append(time.perf_counter() - start)
        own_seconds, *peer_seconds = map(statistics.median, timings.values())
        yield (
            f"update in a training step, {row_count} x {class_count:,}",
            f"{format_microseconds(own_seconds)} µs, {format_ratio(min(peer_seconds) / own_seconds)} the fastest peer",
        )


def _time_in_lockstep(name, own_call, peer_call, results):
    """Time both calls with a fixed call count, since all ranks must run the same collectives."""
    timings = {own_call: [], peer_call: []}
    for _ in range(40):
        for call, seconds in timings.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(3):
                call()
            seconds.append((time.perf_counter() - start) / 3)
    if dist.get_rank() == 0:
        results.put((name, *map(statistics.median, timings.values())))


def _run_rank(rank, rendezvous_path, results):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{rendezvous_path}", world_size=2, rank=rank)
    for class_count in (10, 1000):
        metric, metric_classes = (
            sm.Multiclass(class_count),
            (tm.MulticlassPrecision, tm.MulticlassRecall, tm.MulticlassF1Score),
        )
        peer_metric = torchmetrics.MetricCollection(
            [metric_class(class_count, compute_with_cache=False) for metric_class in metric_classes]
        )
        batch = make_label_pairs(20 * class_count, class_count)[3:]
        metric.update(*batch)
        peer_metric.update(*batch)
        check_agreement(
            "two ranks", {"ours": metric.compute().f1(), "theirs": peer_metric.compute()["MulticlassF1Score"]}
        )

        def compute_scores(metric=metric):
            result = metric.compute()
            return result.precision(), result.recall(), result.f1()

        _time_in_lockstep(
            f"P, R and F1 on 2 ranks, {class_count:,} classes", compute_scores, peer_metric.compute, results
        )

        collection, (peer_scores, peer_loss) = (
            make_validation_collection(class_count),
            make_peer_validation_metrics(class_count, compute_with_cache=False),
        )
        for _ in range(4):
            batch, loss = make_logits(256, class_count)[3:], torch.rand(256)
            collection.update(*batch, loss=loss)
            peer_scores.update(*batch)
            peer_loss.update(loss)
        _time_in_lockstep(
            f"accuracy, P, R, F1, AUROC, ECE and loss on 2 ranks, {class_count:,} classes",
            lambda: collection.compute().to_dict(),
            lambda: (peer_scores.compute(), peer_loss.compute()),
            results,
        )
    dist.destroy_process_group()


def measure_synchronization(device):
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as temporary_directory:
        torch.multiprocessing.spawn(_run_rank, (f"{temporary_directory}/meeting", results), nprocs=2)
    while not results.empty():
        name, own_seconds, peer_seconds = results.get()
        yield (
            name,
            f"{format_microseconds(own_seconds)} µs, {format_ratio(peer_seconds / own_seconds)} MetricCollection",
        )


PARTS = {
    "start_up": measure_start_up,
    "growth": measure_scaling,
    "memory": measure_memory,
    "training_step": measure_training_step,
    "ranks": measure_synchronization,
}


def main(device, rng, selected_parts=None):
    part_names = ("start_up", "training_step") if device == "cuda" else PARTS
    table_rows = [
        row for name in part_names if not selected_parts or name in selected_parts for row in PARTS[name](device)
    ]
    print_table("Other costs", ["what", "measured"], table_rows)
