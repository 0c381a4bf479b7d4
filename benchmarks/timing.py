"""Times candidates in interleaved rounds, so that changes in machine load affect them equally."""

import math
import statistics
import time
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate

ROUND_COUNT, SECONDS_PER_ROUND = 7, 0.02


def is_installed(name):
    return find_spec(name) is not None


class TimedResult(NamedTuple):
    """The return value of a call that measures its own duration, to exclude setup time."""

    value: float
    seconds: float

    def __float__(self):
        return self.value


def _measure_seconds(call, repeat_count, device):
    if device == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        result = call()
    if isinstance(result, TimedResult):
        return result.seconds
    if device == "cuda":
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end) / 1000 / repeat_count
    return (time.perf_counter() - start_time) / repeat_count


def time_interleaved(candidates, device="cpu"):
    """Return each candidate's median seconds per call."""
    repeat_counts, samples = {}, {name: [] for name in candidates}
    for name, call in candidates.items():
        for _ in range(3):  # libraries compile and cache during their first calls
            result = call()
        repeat_counts[name] = (
            1 if isinstance(result, TimedResult) else math.ceil(SECONDS_PER_ROUND / _measure_seconds(call, 1, device))
        )
    for round_index in range(ROUND_COUNT):
        for name, call in candidates.items():
            if round_index < 3 or samples[name][0] < 0.2:
                samples[name].append(_measure_seconds(call, repeat_counts[name], device))
    return {name: statistics.median(durations) for name, durations in samples.items()}


def check_agreement(name, results, tolerance=1e-5):
    """Exit unless all `results` agree within `tolerance`."""
    values = {library: float(result) for library, result in results.items()}
    if not np.ptp(list(values.values())) <= tolerance:
        raise SystemExit(f"{name}: the results differ by more than tolerance={tolerance}: {values}")


def format_microseconds(seconds):
    return "" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def format_ratio(ratio):
    return f"{ratio:,.{int(ratio < 100)}f}x"


def print_table(title, header, rows):
    alignments = ["left", *["right"] * (len(header) - 1)]
    print(f"\n{title}\n\n{tabulate(rows, header, 'pipe', colalign=alignments, disable_numparse=True)}", flush=True)
