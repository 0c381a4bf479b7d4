"""Time and memory grow no faster than the job needs, and settings past a limit are rejected at once."""

import itertools
import tracemalloc
from contextlib import contextmanager

import pytest
import torch

import streammetrics as sm


@contextmanager
def limit_peak_bytes(max_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


def test_state_size_limit_covers_whole_collection():
    with pytest.raises(ValueError, match=r"6\.0 GiB of state, and the limit is 2 GiB"):
        sm.Collection({name: sm.Window(sm.Multiclass(100), 20000) for name in "abcd"})


@pytest.mark.parametrize("top_k", [range(1, 10**7), itertools.count(1)])
def test_too_many_top_k_values_are_rejected_before_allocation(top_k):
    with limit_peak_bytes(2**20), pytest.raises(ValueError, match="fewer values of top_k"):
        sm.Multiclass(10**7, top_k=top_k)


@pytest.mark.parametrize("make_inner", [lambda: sm.PerCase(sm.Binary()), sm.BinaryCurves, sm.Mean])
def test_grouped_memory_is_within_estimate(make_inner):
    arguments = [torch.ones(500)] * (1 if make_inner is sm.Mean else 2)
    estimated_bytes = 8 * (warmup_metric := sm.Grouped(make_inner(), 500))._definition.counter_count
    warmup_metric.update(*arguments, groups=torch.arange(500))  # Load the kernels.
    with limit_peak_bytes(2 * estimated_bytes):  # The update has scratch memory too.
        grouped = sm.Grouped(make_inner(), 500)
        grouped.update(*arguments, groups=torch.arange(500))
        assert tracemalloc.get_traced_memory()[0] < estimated_bytes


@pytest.mark.parametrize("is_grouped", [False, True])
def test_alternating_batch_formats_share_chunks(is_grouped):
    metric = sm.Grouped(sm.BinaryCurves(), 4) if is_grouped else sm.BinaryCurves()
    keywords, target = {"groups": torch.arange(64) % 4} if is_grouped else {}, torch.arange(64) < 32
    for step in range(4000):
        scores = (target * 0.5).to([torch.float32, torch.float64][step % 2])
        metric.update(scores, target, weight=None if step % 3 else 1.0, **keywords)
    store, result = metric._local_states[0].store, metric.compute()
    stores = [store, *store.stores[1:]] if is_grouped else [store]
    assert max(len(row_store.chunks) for row_store in stores) < 40  # Allocating a chunk is linear in the chunk count.
    assert sum(row_store.allocated_bytes for row_store in stores) < 4 * 17 * 256_000
    result = getattr(result, "overall", result)
    assert (result.n, result.auroc()) == (256_000, 1)
