"""Benchmarks `update()` on nine input types, against each peer library and a plain memory read."""

import itertools
import logging
import math
import statistics
from typing import NamedTuple

import torch

import streammetrics as sm
from benchmarks.peers import make_f1_metrics
from benchmarks.timing import check_agreement, format_microseconds, format_ratio, print_table, time_interleaved

logging.getLogger().setLevel(logging.ERROR)  # torcheval logs each absent class
PEERS = ("torchmetrics", "torchmetrics, checks off", "torcheval", "ignite")
GPU_CACHE_BYTES = 2**28


class Input(NamedTuple):
    name: str
    task: str
    class_count: int
    preds: torch.Tensor
    target: torch.Tensor

    def make_accumulator(self, **options):
        if self.task == "binary":
            return sm.Binary(**options)
        return (sm.Multiclass if self.task == "multiclass" else sm.Multilabel)(self.class_count, **options)


def format_shape(*shape):
    return " x ".join(f"{length:,}" for length in shape)


def make_logits(row_count, class_count, *spatial_shape, dtype=torch.float32, device="cpu"):
    scores = torch.randn(row_count, class_count, *spatial_shape, device=device)
    target = torch.randint(class_count, (row_count, *spatial_shape), device=device)
    scores.scatter_add_(
        1, target.unsqueeze(1), torch.full_like(scores[:, :1], math.sqrt(2 * math.log(class_count)) + 0.5)
    )
    return Input(
        f"logits {format_shape(row_count, class_count, *spatial_shape)}",
        "multiclass",
        class_count,
        scores.to(dtype),
        target,
    )


def make_label_pairs(row_count, class_count, device="cpu"):
    target, random_labels = torch.randint(class_count, (2, row_count), device=device)
    preds = torch.where(torch.rand(row_count, device=device) < 0.7, target, random_labels)
    return Input(f"{row_count:,} label pairs, {class_count:,} classes", "multiclass", class_count, preds, target)


def make_probabilities(*shape, dtype=torch.float32, device="cpu"):
    target = torch.randint(2, shape, device=device)
    preds = (torch.randn(shape, device=device) + 2 * target - 1).sigmoid().to(dtype)
    preds[preds == 0.5] = 0.75  # the peers disagree about ties
    task = "multilabel" if len(shape) > 1 else "binary"
    return Input(f"{task} {format_shape(*shape)}", task, shape[-1] if len(shape) > 1 else 2, preds, target)


def make_standard_inputs(vary_size=lambda length: length, dtype=torch.float32):
    for shape in ((32, 3), (256, 10), (256, 1000), (512, 50_257), (8, 21, 256, 256)):
        yield make_logits(*map(vary_size, shape), dtype=dtype)
    yield make_label_pairs(vary_size(10**6), vary_size(10))
    for shape in ((256,), (10**6,), (4096, 100)):
        yield make_probabilities(*map(vary_size, shape), dtype=dtype)


def make_cycling_call(call, batches):
    batch_cycle = itertools.cycle(batches)
    return (lambda: call(*batches[0])) if len(batches) == 1 else lambda: call(*next(batch_cycle))


def benchmark_updates(title, inputs, device):
    rows, ratios = [], []
    for case in inputs:
        # On a GPU, use enough copies that each is evicted from the cache before it is reused.
        copy_count = min(GPU_CACHE_BYTES // case.preds.nbytes + 2, 64) if device == "cuda" else 1
        batches = [(case.preds.to(device, copy=True), case.target.to(device, copy=True)) for _ in range(copy_count)]
        own_metric, peers = case.make_accumulator(), make_f1_metrics(case.task, case.class_count, device)
        if case.task == "multiclass" and case.preds.ndim == 1:
            peers.pop("ignite", None)  # it takes class scores only
        for metric in (own_metric, *peers.values()):
            metric.update(*batches[0])
        check_agreement(
            case.name, {"ours": own_metric.compute().f1()} | {name: peer.compute() for name, peer in peers.items()}
        )
        calls = {name: metric.update for name, metric in ({"ours": own_metric} | peers).items()}
        calls["read"] = lambda preds, target: (preds.sum(), target.sum())
        timings = time_interleaved({name: make_cycling_call(call, batches) for name, call in calls.items()}, device)
        ratios.append(min(timings[name] for name in peers) / timings["ours"])
        peer_ratios = (format_ratio(timings[name] / timings["ours"]) if name in timings else "" for name in PEERS)
        rows.append(
            [
                case.name,
                format_microseconds(timings["ours"]),
                *peer_ratios,
                format_ratio(ratios[-1]),
                f"{timings['ours'] / timings['read']:.2f}",
            ]
        )
    rows.append(["geometric mean", *[""] * (1 + len(PEERS)), format_ratio(statistics.geometric_mean(ratios)), ""])
    print_table(title, ["input", "ours, µs", *PEERS, "fastest peer", "ours / read"], rows)


def main(device, rng):
    def vary_size(length):
        return max(2, round(length * 2 ** rng.uniform(-1, 1)))

    benchmark_updates("Nine kinds of input, float32", make_standard_inputs(), device)
    benchmark_updates("Other shapes, drawn from the seed", make_standard_inputs(vary_size), device)
    benchmark_updates("Other shapes, bfloat16", make_standard_inputs(vary_size, torch.bfloat16), device)
