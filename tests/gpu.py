"""Where the tests of compiled Triton kernels run: on a GPU, or on CPU tensors in a simulator of the CUDA driver."""

import os
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

HAS_GPU = torch.cuda.is_available()
IS_SIMULATED = not HAS_GPU and bool(os.environ.get("STREAMMETRICS_TEST_SIMULATOR"))
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
NEEDS_DRIVER = [pytest.mark.gpu, pytest.mark.skipif(not (HAS_GPU or IS_SIMULATED), reason="needs a CUDA driver")]
parametrize_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


def require_gpu(test):
    return NEEDS_GPU[0](NEEDS_GPU[1](test))


def move_batch(device, arguments, keywords):
    return [argument.to(device) for argument in arguments], {
        name: argument.to(device) for name, argument in keywords.items()
    }


def install_simulator():
    """The simulator validates raw addresses against live tensors, so rows stored in NumPy arrays are registered."""
    sys.path.append(os.environ["STREAMMETRICS_TEST_SIMULATOR"])
    import gpusim

    from streammetrics.kernels.row_buffer import RowChunk

    gpusim.install(arch=90, find_tensors=True)
    os.environ["STREAMMETRICS_BACKEND"] = "cuda"
    initialize = RowChunk.__init__

    def initialize_in_tensors(block, *arguments):
        initialize(block, *arguments)
        views.extend(map(torch.from_numpy, block.tables))
        gpusim.register(*views[-len(block.tables) :])

    views, RowChunk.__init__ = [], initialize_in_tensors


def configure_interpreter():
    """Select Triton's interpreter, and remove redundant work that takes about half of its time."""
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        from triton.runtime import interpreter

        patch_language, launch_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
        builder = interpreter.interpreter_builder
        # Without `debug`, the overflow conditions are computed but never asserted.
        builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    except (ImportError, AttributeError, TypeError):
        return  # Triton is absent, or its internals have changed. The tests then only run slower.
    patched_modules = set()

    def patch_language_once(function):
        """Triton patches `triton.language` again at each call of a device function. Once in a launch is enough."""
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_grid_unpatched(executor, *arguments, **keywords):
        patched_modules.clear()
        return launch_grid(executor, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, launch_grid_unpatched


class OperationLog(TorchDispatchMode):
    """Records the name of each dispatched torch operation."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten.lift_fresh.default:  # On the CPU, rows are stored in NumPy arrays.
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def record_launches():
    """Yields a list, which afterwards has the name of each kernel that was launched."""
    names = []
    if IS_SIMULATED:
        import gpusim

        gpusim.launches.clear()
        yield names
        names += [launch.name for launch in gpusim.launches]
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield names
        torch.cuda.synchronize()
    names += [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
