import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from torch.utils.data import Sampler

from tests.processes import ROOT, run_forked_script

to_tensor = torch.tensor
FLOAT_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGER_DTYPES = [
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
]
rngs = st.integers(0, 2**32).map(np.random.default_rng)


def assert_close(actual, expected, tolerance=1e-12):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def choose_random(rng, choices):
    return choices[rng.integers(len(choices))]


def randomize_strides(rng, tensor):
    """Return a copy of `tensor` with a random axis order in memory, and a random step of 1 or 2."""
    order, step = rng.permutation(tensor.ndim).tolist(), int(rng.integers(1, 3))
    storage = torch.zeros([tensor.shape[axis] * step for axis in order], dtype=tensor.dtype)
    view = storage[(slice(None, None, step),) * tensor.ndim].permute(np.argsort(order).tolist())
    return view.copy_(tensor)


def compute_with_random_batching(backend, rng, make_accumulator, *inputs, **keywords):
    """Compute the result with a random row order, batch split, memory layout and merge tree."""
    row_count = len(inputs[0])
    batches = np.split(rng.permutation(row_count), np.sort(rng.integers(0, row_count + 1, rng.integers(4))))
    accumulators = [make_accumulator() for _ in range(rng.integers(1, 4))]

    def select_rows(tensor, indices):
        return randomize_strides(rng, torch.stack([tensor[index] for index in indices]) if len(indices) else tensor[:0])

    for indices in batches:
        batch_keywords = {name: select_rows(value, indices) for name, value in keywords.items() if value is not None}
        backend.update(
            choose_random(rng, accumulators), *(select_rows(tensor, indices) for tensor in inputs), **batch_keywords
        )
    while len(accumulators) > 1:
        first, second = accumulators.pop(rng.integers(len(accumulators))), accumulators.pop()
        accumulators.append(first + second if rng.random() < 0.5 else first.merge(second))
    return accumulators[0].compute()


def make_random_weights(rng, shape):
    return choose_random(
        rng,
        [
            None,
            None,
            to_tensor(rng.random(shape) + 0.1),
            to_tensor(rng.integers(1, 5, shape)),
            to_tensor(rng.random(shape) + 0.1).float(),
        ],
    )


def run_python(*arguments, env=None, cwd=None, timeout=240):
    """Run Python with `arguments` in a child process, assert that it succeeds, and return its standard output.

    An example is forked with its imports preloaded. Anything else gets a new interpreter, which takes seconds longer.
    """
    if len(arguments) == 1 and env is None and Path(arguments[0]).parent == ROOT / "examples":
        return run_forked_script(arguments[0], cwd, timeout)
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-5000:]
    return process.stdout


class ForwardingSampler(Sampler):
    """Yields the indices of `inner`, and has no `rank` or `num_replicas` attribute."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)
