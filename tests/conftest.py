import gc
import inspect
import json
import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, is_hypothesis_test, settings

import streammetrics as sm
from streammetrics.definitions.wrappers import PartitionedGroups
from streammetrics.inputs import one_hot
from tests import gpu
from tests.helpers import run_python
from tests.processes import RankPool

if gpu.IS_SIMULATED:
    gpu.install_simulator()
elif not gpu.HAS_GPU:
    gpu.configure_interpreter()
os.environ["MPLBACKEND"] = "Agg"
# xdist's workers and all subprocesses inherit these. Idle threads that spin would take the cores from other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if sys.platform != "win32":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@contextmanager
def _set_sync_debug_mode(mode):
    original_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(original_mode)


class Backend:
    """Runs updates on one back end. On a GPU, a synchronization in one raises, unless docs/devices.md lists it."""

    def __init__(self, name, device):
        self.name, self.device = name, device

    def move_to_device(self, value):
        if not isinstance(value, torch.Tensor) or self.device == "cpu":
            return value
        storage = value.detach().as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0)
        return storage.to(self.device).as_strided(value.shape, value.stride(), value.storage_offset())

    def forbid_cuda_sync(self):
        return _set_sync_debug_mode("error") if self.device == "cuda" else nullcontext()

    def update(self, accumulator, *args, **kwargs):
        args, kwargs = (
            [*map(self.move_to_device, args)],
            {name: self.move_to_device(value) for name, value in kwargs.items()},
        )
        with self.forbid_cuda_sync():
            accumulator.update(*args, **kwargs)
        return accumulator

    def update_and_compute(self, accumulator, *args, **kwargs):
        return self.update(accumulator, *args, **kwargs).compute()

    def assert_rejects_batch(self, accumulator, *args, match, **kwargs):
        """Assert that the CPU back end raises in `update()`, and that the others raise in `compute()`."""
        stays_on_cpu = self.name == self.device == "cuda" and not any(map(torch.is_tensor, args))
        if self.name == "cpu" or stays_on_cpu:
            checksum = accumulator.state_dict()["checksum"]
            with pytest.raises(ValueError, match=match):
                self.update(accumulator, *args, **kwargs)
            assert accumulator.state_dict()["checksum"] == checksum
        else:
            self.update(accumulator, *args, **kwargs)
            with pytest.raises(sm.InvalidSamplesError, match="left out"):
                accumulator.compute()


def _make_backend_parameter(name, device):
    marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.slow] * (name != "cpu")
    return pytest.param((name, device), id=f"{name}-on-{device}", marks=marks)


BACKEND_PARAMETERS = [
    _make_backend_parameter("cpu", "cpu"),
    _make_backend_parameter("portable", "cpu"),
    _make_backend_parameter("cuda", "cuda" if gpu.HAS_GPU else "cpu"),
]
BACKEND_PARAMETERS += [_make_backend_parameter("portable", "cuda")] * gpu.HAS_GPU
TOO_LARGE_TO_INTERPRET = {"test_wnut17", "test_large_batches_and_half_precision"}


MAX_INTERPRETED_EXAMPLES = 10


def _limit_example_count(test_function, monkeypatch):
    """Hypothesis has no public way to give one parameter of a test its own settings."""
    if is_hypothesis_test(test_function):
        original = test_function._hypothesis_internal_use_settings
        limited = settings(original, max_examples=min(original.max_examples, MAX_INTERPRETED_EXAMPLES))
        monkeypatch.setattr(test_function, "_hypothesis_internal_use_settings", limited)


@pytest.fixture(params=BACKEND_PARAMETERS)
def backend(request, monkeypatch):
    name, device = request.param
    if name == "cuda":
        pytest.importorskip("triton", minversion="3.6")
        if not gpu.HAS_GPU and request.node.originalname in TOO_LARGE_TO_INTERPRET:
            pytest.skip("it would take minutes in Triton's interpreter")
        if not gpu.HAS_GPU:
            _limit_example_count(request.function, monkeypatch)
    if (name, device) != ("cuda", "cuda"):  # On a GPU, the default must select Triton, and the CPU for lists.
        monkeypatch.setenv("STREAMMETRICS_BACKEND", name)
    if device == "cuda":
        for owner, function_name in ((one_hot, "_summarize_rows"), (PartitionedGroups, "_get_group_indices")):
            monkeypatch.setattr(owner, function_name, _set_sync_debug_mode("default")(getattr(owner, function_name)))
    return Backend(name, device)


@pytest.fixture
def load_reference_data():
    """Return a function that loads a data set by name: its arrays (or else its directory), and the expected scores."""
    if not os.environ.get("STREAMMETRICS_TEST_DATA"):
        pytest.skip("STREAMMETRICS_TEST_DATA is not set")

    def load_data_set(name):
        directory = Path(os.environ["STREAMMETRICS_TEST_DATA"]) / name
        arrays = np.load(directory / "data.npz") if (directory / "data.npz").exists() else directory
        return arrays, json.loads((directory / "expected.json").read_text())

    return load_data_set


@pytest.fixture(autouse=True)
def restore_grad_mode():
    """A KeyboardInterrupt that a test injects into `no_grad.__exit__` would disable gradients for later tests."""
    with torch.enable_grad():
        yield


@pytest.fixture(scope="module", autouse=True)
def get_rank_pool():
    """Return a function that gives the module's `RankPool` for a world size."""
    with ExitStack() as stack:
        yield cache(lambda world_size: stack.enter_context(RankPool(world_size)))


@pytest.fixture
def rank():
    """A placeholder: in a test with the `ranks` marker, each process receives its own rank."""


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if "world_size" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world_size")
        metafunc.parametrize("world_size", marker.args)


def pytest_pyfunc_call(pyfuncitem):
    """Run a test with the `ranks` marker on every rank, instead of in this process."""
    if not (marker := pyfuncitem.get_closest_marker("ranks")):
        return None
    function, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(function).parameters if name != "monkeypatch"}
    world_size, is_isolated = pyfuncitem.callspec.params["world_size"], marker.kwargs.get("is_isolated")
    with RankPool(world_size) if is_isolated else nullcontext(fixtures["get_rank_pool"](world_size)) as pool:
        pool.run_function(function, **arguments)
    return True


# Substrings of test IDs: files of Triton and torch.compile tests, and Monte Carlo simulations.
SLOW_TEST_PATTERNS = [
    "test_devices.py::test_torch_compile",
    "test_gpu_fast_paths.py",
    "test_hardware.py",
    "test_triton_",
    "_coverage",
    "_error_rate",
]


def _starts_subprocess(test_function):
    return any(test_function.__globals__.get(name) is run_python for name in test_function.__code__.co_names)


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        matches_pattern = any(pattern in item.nodeid for pattern in SLOW_TEST_PATTERNS)
        if matches_pattern or item.get_closest_marker("ranks") or _starts_subprocess(item.function):
            item.add_marker(pytest.mark.slow)
    # Multi-rank files run last, on a warm Numba cache. Otherwise every rank would compile each kernel.
    multi_rank_paths = {item.path for item in items if item.get_closest_marker("ranks")}
    items.sort(key=lambda item: item.path in multi_rank_paths)


def pytest_collection_finish():
    gc.freeze()  # Full collections, and the simulator's search for tensors, then skip the imported modules' objects.
