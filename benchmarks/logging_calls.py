"""Benchmarks several tasks in one update, resized scores, and an epoch through `AsMetricCollection`."""

import torch
import torchmetrics
from torch.nn.functional import interpolate
from torchmetrics import classification

import streammetrics as sm
from benchmarks.timing import check_agreement, format_microseconds, format_ratio, print_table, time_interleaved
from streammetrics.integrations.lightning import AsMetricCollection


def make_task_jobs(device, row_count):
    topic = torch.randn(row_count, 6, device=device), torch.randint(6, (row_count,), device=device)
    spam = torch.rand(row_count, device=device), torch.randint(2, (row_count,), device=device)
    losses = torch.rand(row_count, device=device)
    val = sm.Collection({"topic": sm.Multiclass(6), "spam": sm.Binary(), "loss": sm.Mean()})

    def update_members():
        val["topic"].update(*topic)
        val["spam"].update(*spam)

    def update_twice():
        val.update(topic=topic)
        val.update(spam=spam)

    def update_members_and_loss():
        update_members()
        val["loss"].update(losses)

    name = f"two tasks, {row_count:,} rows"
    yield name, lambda: val.update(topic=topic, spam=spam), "each member's update", update_members
    yield name, lambda: val.update(topic=topic, spam=spam), "one Collection.update for each", update_twice
    yield (
        f"{name}, and a loss",
        lambda: val.update(topic=topic, spam=spam, loss=losses),
        "each member's update",
        update_members_and_loss,
    )


def make_resize_job(device, image_count, class_count, source_size, size):
    logits = torch.randn(image_count, class_count, source_size, source_size, device=device)
    masks = torch.randint(class_count, (image_count, size, size), device=device)
    resizing, plain = sm.Multiclass(class_count, resize="bilinear"), sm.Multiclass(class_count)

    def update_interpolated():
        plain.update(interpolate(logits, (size, size), mode="bilinear"), masks)

    resizing.update(logits, masks)
    update_interpolated()
    name = f"resize {image_count} x {class_count} x {source_size} x {source_size} to {size}"
    check_agreement(name, {"ours": resizing.compute().f1(), "interpolate": plain.compute().f1()})
    return name, lambda: resizing.update(logits, masks), "interpolate, then update", update_interpolated


def make_epoch_job(device, row_count):
    batch = torch.randn(row_count, 10, device=device), torch.randint(10, (row_count,), device=device)
    metric_classes = {
        "precision": classification.MulticlassPrecision,
        "recall": classification.MulticlassRecall,
        "f1": classification.MulticlassF1Score,
    }
    ours = AsMetricCollection(sm.Multiclass(10), scores=list(metric_classes))
    peer = torchmetrics.MetricCollection({name: make(10, validate_args=False) for name, make in metric_classes.items()})

    def run_epoch(collection):
        for _ in range(100):
            collection.update(*batch)
        scores = {key: metric.compute() for key, metric in collection.items()}
        collection.reset()
        return scores["f1"]

    name = f"AsMetricCollection, 100 x {row_count:,} rows"
    check_agreement(name, {"ours": run_epoch(ours), "torchmetrics": run_epoch(peer.to(device))})
    return name, lambda: run_epoch(ours), "torchmetrics", lambda: run_epoch(peer)


def main(device, rng):
    small_row_count, large_row_count = int(rng.integers(200, 600)), int(rng.integers(80_000, 120_000))
    jobs = [*make_task_jobs(device, small_row_count), *make_task_jobs(device, large_row_count)]
    jobs += [
        make_resize_job(device, *shape)
        for shape in ((8, 150, 128, 512), (4, 19, 64, 256), (16, 3, 56, 224), (16, 3, 128, 512))
    ]
    rows = []
    for name, own_call, peer_name, peer_call in [*jobs, make_epoch_job(device, small_row_count)]:
        timings = time_interleaved({"ours": own_call, "peer": peer_call}, device)
        rows.append(
            [name, format_microseconds(timings["ours"]), peer_name, format_ratio(timings["peer"] / timings["ours"])]
        )
    print_table("Logging", ["job", "ours, µs", "peer", "ratio"], rows)
