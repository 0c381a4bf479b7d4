"""Benchmarks GAUC with discovered groups against vectorized group-bys of polars and pandas."""

import time
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import torch

import streammetrics as sm
from benchmarks.timing import check_agreement, format_ratio, print_table

BATCH_SIZE, ROUND_COUNT = 8192, 5


def make_rows(rng, row_count, user_count, is_skewed):
    user_ids = rng.integers(-(2**63), 2**63 - 1, user_count)
    user_indices = (user_count * rng.random(row_count) ** (3 if is_skewed else 1)).astype(np.int64)
    scores = rng.random(row_count, np.float32)
    return scores, (rng.random(row_count) < 0.1 + 0.4 * scores).astype(np.int8), user_ids[user_indices]


def compute_gauc(scores, target, users, batch_size=BATCH_SIZE):
    metric = sm.Grouped(sm.BinaryCurves())
    batches = zip(*(column.split(batch_size) for column in (scores, target, users)), strict=True)
    for score_batch, target_batch, user_batch in batches:
        metric.update(score_batch, target_batch, groups=user_batch)
    return metric.compute().mean("auroc", weighted=True)


def average_rank_sums(rank_sums, positive_counts, row_counts):
    """Return GAUC from each user's sum of the positives' ranks, by the Mann-Whitney formula."""
    positive_counts = positive_counts.astype(np.float64)
    pair_counts = positive_counts * (row_counts - positive_counts)
    u_statistics, is_defined = rank_sums - positive_counts * (positive_counts + 1) / 2, pair_counts > 0
    return np.average(u_statistics[is_defined] / pair_counts[is_defined], weights=row_counts[is_defined])


def compute_gauc_with_polars_rank(frame):
    sums = frame.group_by("user").agg(
        (pl.col("score").rank() * pl.col("target")).sum(), pl.col("target").cast(pl.Int32).sum(), pl.len()
    )
    return average_rank_sums(*(sums[name].to_numpy() for name in ("score", "target", "len")))


def compute_gauc_with_polars_window(frame):
    ranked = frame.lazy().with_columns(pl.col("score").rank().over("user") * pl.col("target"))
    sums = ranked.group_by("user").agg(pl.col("score").sum(), pl.col("target").cast(pl.Int32).sum(), pl.len()).collect()
    return average_rank_sums(*(sums[name].to_numpy() for name in ("score", "target", "len")))


def compute_gauc_with_pandas(frame):
    codes, target = pd.factorize(frame["user"])[0], frame["target"].to_numpy()
    ranks = frame["score"].groupby(codes, sort=False).rank().to_numpy()
    return average_rank_sums(np.bincount(codes, ranks * target), np.bincount(codes, target), np.bincount(codes))


def measure_peak_bytes(call):
    """Return the peak of allocated bytes. It includes reserved capacity that the OS has not backed with memory."""
    tracemalloc.start()
    call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def run_case(device, rng, row_count, user_count, is_skewed):
    arrays = make_rows(rng, row_count, user_count, is_skewed)
    columns = dict(zip(("score", "target", "user"), arrays, strict=True))
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    polars_frame, pandas_frame = pl.DataFrame(columns), pd.DataFrame(columns)
    calls = {
        "ours": lambda: compute_gauc(*tensors, row_count),
        "ours in batches": lambda: compute_gauc(*tensors),
        "polars rank": lambda: compute_gauc_with_polars_rank(polars_frame),
        "polars window": lambda: compute_gauc_with_polars_window(polars_frame),
        "pandas": lambda: compute_gauc_with_pandas(pandas_frame),
    }
    name = f"{row_count:,} rows, {user_count:,} {'skewed ' * is_skewed}users"
    calls["ours"]()  # compiles the kernels
    seconds, values = dict.fromkeys(calls, np.inf), {}
    for round_index in range(ROUND_COUNT):
        for library, call in calls.items():
            if not round_index or seconds[library] < 1.5:
                start_time = time.perf_counter()
                values[library] = call()
                seconds[library] = min(seconds[library], time.perf_counter() - start_time)
    check_agreement(name, values, 1e-9)
    own_seconds, batched_seconds = seconds.pop("ours"), seconds.pop("ours in batches")
    return [
        name,
        f"{1000 * own_seconds:,.0f}",
        *(format_ratio(peer_seconds / own_seconds) for peer_seconds in seconds.values()),
        format_ratio(min(seconds.values()) / batched_seconds),
        f"{measure_peak_bytes(calls['ours in batches']) / row_count:.0f}",
    ]


def main(device, rng):
    cases = [(5_000_000, 200_000, False), (2_000_000, 100_000, True), (2_000_000, 100, False), (50_000, 5_000, False)]
    print_table(
        f"GAUC of complete columns. The last two columns feed ours batches of {BATCH_SIZE:,} rows instead.",
        [
            "",
            "ours (ms)",
            "polars rank",
            "polars window",
            "pandas",
            "fastest peer, in batches",
            "peak host bytes per row",
        ],
        [run_case(device, rng, *case) for case in cases],
    )
