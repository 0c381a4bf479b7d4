"""Helpers that build results for several test modules."""

import torch

import streammetrics as sm

SPECIAL_CHARACTER_NAMES = ["<script>alert(1)</script>", r"$\nothing{$", "_hidden", "007", "two\nlines\x1b[31m"]


def make_multiclass_results(classes):
    """Return a `Multiclass` result and a `MulticlassCurves` result for 30 random rows per class."""
    class_count = classes if isinstance(classes, int) else len(classes)
    torch.manual_seed(0)
    target = torch.arange(30 * class_count) % class_count
    logits = torch.randn(len(target), class_count) + 2 * torch.nn.functional.one_hot(target)
    metrics = sm.Multiclass(classes), sm.MulticlassCurves(classes, scores="logits")
    for metric in metrics:
        metric.update(logits, target)
    return [metric.compute() for metric in metrics]


def update_and_compute(metric, *args, **kwargs):
    metric.update(*args, **kwargs)
    return metric.compute()
