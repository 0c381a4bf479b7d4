"""Benchmarks precision@k and recall@k against `topk` and `gather` written by hand, which count nothing else."""

import numpy as np
import torch

import streammetrics as sm
from benchmarks.timing import check_agreement, format_microseconds, format_ratio, print_table, time_interleaved

# (rows, labels, maximum true labels in a row, top_k)
CASES = [
    (256, 30_000, 10, [1, 5]),
    (256, 30_000, 100, [10, 100]),
    (32, 500_000, 10, [1, 5]),
    (4096, 80, 5, [1, 5]),
    (256, 2000, 1000, [1, 500]),
    (32, 100, 5, [1, 5]),
]


def make_batch(row_count, label_count, max_true_count, device, rng):
    """Return logits that favor the true labels, as a trained model's do, and those labels as lists and indicators."""
    true_counts = rng.integers(1, max_true_count + 1, row_count)
    label_lists = [rng.choice(label_count, true_count, replace=False).tolist() for true_count in true_counts]
    indicators = torch.zeros(row_count, label_count, dtype=torch.bool)
    for row, labels in zip(indicators, label_lists, strict=True):
        row[labels] = True
    logits = torch.randn(row_count, label_count) + 4 * indicators - 3
    return logits.to(device), label_lists, indicators.to(device)


def compute_by_hand(logits, indicators, true_counts, top_k):
    """Return precision@k and recall@k for each k. The caller prepares `indicators`, which favors this peer."""
    hit_counts = indicators.gather(1, logits.topk(top_k[-1]).indices).cumsum(1)
    return [((hit_counts[:, k - 1] / k).mean(), (hit_counts[:, k - 1] / true_counts).mean()) for k in top_k]


def main(device, rng):
    rows = []
    for row_count, label_count, max_true_count, top_k in CASES:
        logits, label_lists, indicators = make_batch(row_count, label_count, max_true_count, device, rng)
        name, true_counts = f"{row_count:,} x {label_count:,}, top_k={top_k}", indicators.sum(1)
        calls = {"by hand": lambda: compute_by_hand(logits, indicators, true_counts, top_k)}
        for targets, target in {"indices": label_lists, "indicators": indicators}.items():
            metric = sm.Multilabel(label_count, top_k=top_k, targets=targets, scores="logits")
            calls[targets] = lambda metric=metric, target=target: metric.update(logits, target)
            calls[targets]()
            result = metric.compute()
            for k, (precision, recall) in zip(top_k, calls["by hand"](), strict=True):
                check_agreement(f"{name}, precision@{k}", {targets: result.precision_at(k), "by hand": precision})
                check_agreement(f"{name}, recall@{k}", {targets: result.recall_at(k), "by hand": recall})
        seconds = time_interleaved(calls, device)
        ratios = [format_ratio(seconds["by hand"] / seconds[targets]) for targets in ("indices", "indicators")]
        rows.append([name, *map(format_microseconds, seconds.values()), *ratios])
    header = ["scores", "topk and gather", "label lists", "indicators", "speedup, lists", "speedup, indicators"]
    print_table("Precision@k and recall@k, microseconds per update", header, rows)


if __name__ == "__main__":
    main("cpu", np.random.default_rng(0))
