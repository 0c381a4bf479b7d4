"""`Mean`, and accumulators that users write on `Sums`."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.utils.data import DistributedSampler

import streammetrics as sm
from tests.helpers import (
    FLOAT_DTYPES,
    assert_close,
    choose_random,
    compute_with_random_batching,
    make_random_weights,
    rngs,
    to_tensor,
)
from tests.kinds import Margin

SCORES, LABELS = to_tensor([[0.625, 0.375], [0.125, 0.875], [0.5, 0.5]]), to_tensor([0, 1, 1])


class TopScores(sm.Sums):
    def __init__(self, k):
        self.fields = {"top": (k,), "rows": ()}
        super().__init__()
        self.k = k

    def per_row(self, preds, target):
        return {"top": preds.topk(self.k).values, "rows": torch.ones(len(target))}

    def read(self, top, rows):
        return {"top": top / rows}


@given(rng=rngs)
def test_mean_matches_numpy(backend, rng):
    shape = (rng.integers(1, 40), *choose_random(rng, [(), (3,), (2, 2)]))
    values, weight = (
        to_tensor(rng.normal(size=shape) * 100).to(choose_random(rng, FLOAT_DTYPES)),
        make_random_weights(rng, choose_random(rng, [shape, shape[:1]])),
    )
    result = compute_with_random_batching(backend, rng, sm.Mean, values, weight=weight)
    sample_weight = np.ones(shape) if weight is None else np.broadcast_to(weight.double().numpy().T, shape[::-1]).T
    assert_close(
        [result.mean(), result.n],
        [np.average(values.double().numpy(), weights=sample_weight), sample_weight.sum()],
        1e-10,
    )


def test_mean_accumulates_in_float64_and_detaches_inputs():
    mean, loss = sm.Mean(), torch.tensor(0.1, requires_grad=True) * 1
    mean.update(torch.full((2**20,), 2.0**10 + 2.0**-10))
    assert mean.compute(reset=True).mean() == 2.0**10 + 2.0**-10
    mean.update(loss, weight=3)
    mean.update(0.5)
    assert_close(float(mean.compute()), (3 * loss.item() + 0.5) / 4)


def test_nan_propagates_and_invalid_weights_raise(backend):
    assert math.isnan(backend.update_and_compute(sm.Mean(), to_tensor([1, math.nan])).mean())
    assert backend.update_and_compute(sm.Mean(), to_tensor([1, math.nan]), weight=to_tensor([2, 0])).mean() == 1
    with pytest.raises(ValueError, match=r"weight holds -1 in row 1|weight that is negative"):
        backend.update_and_compute(sm.Mean(), to_tensor([1, 2]), weight=to_tensor([1, -1]))
    with pytest.raises(ValueError, match=r"weight has shape \(3,\)"):
        sm.Mean().update([1, 2], weight=[1, 2, 3])


def test_float_sums_with_weights_padding_and_checkpoints():
    margin, resumed = Margin(), Margin()
    assert math.isnan(margin.compute())
    margin.drop_padding(DistributedSampler(range(5), num_replicas=2, rank=1))  # This rank's third row is padding.
    margin.update(SCORES, LABELS, weight=[1, 3, 9])
    resumed.load_state_dict(margin.state_dict())
    for equivalent_metric in (margin, resumed, copy.deepcopy(margin), margin + Margin()):
        assert equivalent_metric.compute() == (0.25 + 3 * 0.75) / 4


def test_wrappers_accept_subclass_with_constructor_arguments():
    grouped, window = sm.Grouped(TopScores(2), ["a", "b"]), sm.Window(TopScores(1), 1)
    grouped.update(SCORES, LABELS, groups=["a", "b", "a"])
    for rows in ([0], [1, 2]):
        window.update(SCORES[rows], LABELS[rows])
    grouped, window = pickle.loads(pickle.dumps((grouped, window)))
    assert_close(grouped.compute()["a"]["top"], [0.5625, 0.4375])
    assert_close(window.compute()["top"], [0.6875])
    assert grouped.compute().to_dict()["groups/b/top/0"] == 0.875 and "overall" in str(grouped.compute())
    with pytest.raises(ValueError, match=r"fields.top is \[2\] in one and \[1\]"):
        TopScores(2) + TopScores(1)


def test_redefined_subclass_uses_its_own_methods():
    def define_subclass(scale):
        class Total(sm.Sums):
            fields = {"total": ()}  # noqa: RUF012

            def per_row(self, preds, target):
                return {"total": preds}

            def read(self, total):
                return scale * total

        return Total

    first_metric, redefined_window = define_subclass(1)(), sm.Window(define_subclass(10)(), 2)
    first_metric.update([0.25, 0.35], [0, 0])
    redefined_window.update([0.25, 0.35], [0, 0])
    assert_close(
        [
            first_metric.compute(),
            copy.copy(redefined_window).compute(),
            define_subclass(100)().merge(first_metric).compute(),
        ],
        [0.6, 6, 60],
    )


@pytest.mark.parametrize(
    ("per_row_output", "error_pattern"),
    [
        ({"margin": LABELS}, "exactly the fields"),
        ({"margin": SCORES, "rows": LABELS}, r"'margin' the shape \(3, 2\).*\(3,\)"),
        ({"margin": LABELS.sum(), "rows": LABELS}, "Keep the axis of rows"),
    ],
)
def test_invalid_per_row_output_raises(per_row_output, error_pattern):
    margin = Margin()
    margin.per_row = lambda preds, target: per_row_output
    with pytest.raises(ValueError, match=error_pattern):
        margin.update(SCORES, LABELS)


def test_nan_mean_ranks_as_worst_group():
    grouped = sm.Grouped(sm.Mean(), 3)
    grouped.update([5, math.nan], groups=[0, 1])
    assert grouped.compute().worst()[0] == 1


def test_integer_beyond_64_bits_raises():
    mean = sm.Mean()
    for _ in range(3):
        mean.update(1)
    with pytest.raises(ValueError, match="does not fit in 64 bits"):
        mean.update(10**400)
    assert mean.compute().n == 3
