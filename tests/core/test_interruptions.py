"""Updates are atomic with respect to signals, exceptions and forks."""

import itertools
import os
import random
import signal
import sys
import tracemalloc

import pytest
import torch

import streammetrics as sm
from tests.helpers import assert_close, run_python
from tests.kinds import ACCUMULATOR_FACTORIES, compute_score_list, make_update_arguments

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")
for_each_kind = pytest.mark.parametrize("kind", ACCUMULATOR_FACTORIES)


def get_row_count(state):
    return (state["members"][0] if "members" in state else state)["position"][0]


class Reference:
    """Computes the expected scores after any number of complete batches."""

    def __init__(self, kind):
        (self.arguments, self.keywords), self.kind, self.scores_by_batch_count = (
            make_update_arguments(kind, range(6)),
            kind,
            [],
        )
        self.metric = ACCUMULATOR_FACTORIES[kind]()

    def update_metric(self, metric):
        metric.update(*self.arguments, **self.keywords)

    def check_state(self, state):
        batch_count, remainder = divmod(get_row_count(state), 6)
        while len(self.scores_by_batch_count) <= batch_count:
            self.scores_by_batch_count.append(compute_score_list(self.metric))
            self.update_metric(self.metric)
        loaded = ACCUMULATOR_FACTORIES[self.kind]()
        loaded.load_state_dict(state)
        assert remainder == 0
        assert_close(compute_score_list(loaded), self.scores_by_batch_count[batch_count])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.timeout(120, method="thread")  # The default method uses SIGALRM itself.
@for_each_kind
def test_signals_observe_only_complete_batches(kind, request):
    """Over all the kinds, this sends more than 1,000 signals."""
    reference, metric, states, rng = Reference(kind), ACCUMULATOR_FACTORIES[kind](), [], random.Random(0)
    for _ in range(3):  # Warm up, so that the signals interrupt updates and not compilation.
        reference.update_metric(metric)

    def handle_signal(signal_number, frame):
        states.append(metric.state_dict())
        metric.compute()
        if len(states) % 2:
            raise KeyboardInterrupt

    original_handler = signal.signal(signal.SIGALRM, handle_signal)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, original_handler))
    for signal_count in range(50):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4))
            for step in itertools.count():
                if len(states) > signal_count:
                    break
                metric.reset() if step % 5 == 2 else reference.update_metric(metric)
        except KeyboardInterrupt:
            states[-1] = metric.state_dict()
    for state in states:
        reference.check_state(state)


@for_each_kind
@pytest.mark.parametrize("operation", ["update", "reset", "merge"])
def test_exception_at_any_line_leaves_consistent_state(kind, operation):
    reference, metric, other, line_counter = (
        Reference(kind),
        ACCUMULATOR_FACTORIES[kind](),
        ACCUMULATOR_FACTORIES[kind](),
        itertools.count(),
    )
    if operation == "merge" and ("window" in kind or "collection" in kind):
        pytest.skip("Merging aligns the steps of windows, so the result differs from a longer stream.")
    for accumulator in (metric, metric, other):
        reference.update_metric(accumulator)
    run_operation = {
        "update": lambda: reference.update_metric(metric),
        "reset": metric.reset,
        "merge": lambda: metric.merge(other),
    }[operation]

    def trace_lines(frame, event, argument):
        if event == "line" and next(line_counter) == failing_line_index:
            raise KeyboardInterrupt
        return trace_lines

    initial_scores, failing_line_index = compute_score_list(metric), 0
    while True:
        line_counter, original_trace = itertools.count(), sys.gettrace()
        sys.settrace(trace_lines)
        try:
            run_operation()
        except KeyboardInterrupt:
            failing_line_index += 1 + failing_line_index // 20
        else:
            break
        finally:
            sys.settrace(original_trace)
        if str(compute_score_list(metric)) != str(initial_scores):
            break
    expected = ACCUMULATOR_FACTORIES[kind]()
    for _ in range({"update": 3, "reset": 0, "merge": 3}[operation]):
        reference.update_metric(expected)
    assert failing_line_index > 0
    assert_close(compute_score_list(metric), compute_score_list(expected))
    for accumulator in (metric, expected):
        reference.update_metric(accumulator)
    assert_close(compute_score_list(metric), compute_score_list(expected))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_fork_while_another_thread_compiles_and_updates(tmp_path):
    script = """
import os, threading, time, torch, streammetrics as sm
metric, y, done = sm.Paired(sm.Multiclass(4)), torch.arange(50_000) % 4, False
def update_until_done():
    while not done:
        metric.update(y, y, y)
thread = threading.Thread(target=update_until_done)
thread.start()
for pause in (0.05, 0.01, 0.002, 0.003, 0.001):
    time.sleep(pause)
    if not os.fork():
        metric.update(y, y, y)
        result = metric.compute()
        os._exit(result.a.n != result.b.n or result.a.n % 50_000)
    print(os.wait()[1])
done = True
"""
    assert run_python("-c", script, env={"NUMBA_CACHE_DIR": str(tmp_path)}, timeout=120).split() == ["0"] * 5


def test_long_window_computes_in_bounded_memory():
    window, labels = sm.Window(sm.Multiclass(256), 200), torch.arange(256)
    for _ in range(200):
        window.update(labels, labels)
    tracemalloc.start()
    result = window.compute()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.n == 200 * 256 and peak_bytes < 5 * 8 * 256**2
