"""Effects on the user's process: imports, threads, forks, the disk cache and changed dependencies."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow
UPDATE_SCRIPT = """
import torch, streammetrics as sm
def check_update():
    metric, y = sm.Multiclass(4), torch.arange(500_000) % 4 if "y" not in globals() else globals()["y"]
    metric.update(y, y)
    assert metric.compute().tp.tolist() == [125_000] * 4
"""


def test_import_loads_no_heavy_dependency():
    module_names = run_python("-c", "import sys, streammetrics; print(*sys.modules)").split()
    assert not {"numba", "triton", "torchmetrics", "matplotlib", "tabulate", "torch._dynamo"} & set(module_names)
    module_names = run_python("-c", "import sys, streammetrics.integrations.huggingface; print(*sys.modules)").split()
    assert not {"lightning", "ignite", "torchmetrics"} & set(module_names)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_thread_count_is_unchanged_and_forked_child_can_update():
    script = """
import os
torch.set_num_threads(1)
before = len(os.listdir("/proc/self/task")) if os.path.exists("/proc") else 0
sm.Binary().update([1], [1])
before = before and len(os.listdir("/proc/self/task"))
y = torch.arange(500_000) % 4
check_update()
assert torch.get_num_threads() == 1 and before == (before and len(os.listdir("/proc/self/task")))
torch.set_num_threads(2)
check_update()
assert torch.get_num_threads() == 2
if not os.fork():
    check_update()
    scores, target = y.numpy() / 4, y.numpy() > 1
    for metric in (sm.BinaryCurves(), sm.BinaryCurves(max_bytes=2**21), sm.Binary(per_sample=True)):
        metric.update(scores, target)
        assert min((metric + metric).compute().to_dict().values()) >= 0.5
    sm.Paired(sm.Binary()).update(scores, scores, target)
    os._exit(torch.get_num_threads() - 2)
print(os.wait()[1])
"""
    assert run_python("-c", UPDATE_SCRIPT + script, timeout=100).strip() == "0"


def test_processes_share_and_repair_disk_cache(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    with ThreadPoolExecutor(3) as pool:
        assert "data saved" in "".join(
            pool.map(lambda _: run_python("-c", UPDATE_SCRIPT + "check_update()", env=env), range(3))
        )
    output = run_python("-c", UPDATE_SCRIPT + "check_update()", env=env)
    assert "data loaded" in output and "data saved" not in output

    corruptions = [
        lambda contents: b"",
        lambda contents: contents[: len(contents) // 2],
        lambda contents: contents[:900] + bytes(2000) + contents[2900:],
    ]
    for file_index, index_file in enumerate(sorted(tmp_path.rglob("*.nbi"))):
        file = index_file if file_index % 2 else index_file.with_suffix(".1.nbc")
        file.write_bytes(corruptions[file_index % 3](file.read_bytes()))
    assert "data saved" in run_python("-c", UPDATE_SCRIPT + "check_update()", env=env)
    assert "data saved" not in run_python("-c", UPDATE_SCRIPT + "check_update()", env=env)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs limits on resources")
def test_float16_on_a_generic_processor_with_a_full_disk(tmp_path):
    script = """
import resource, signal, torch, streammetrics as sm
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
all_values = torch.arange(-2**15, 2**15).short().view(torch.float16)
curves = sm.BinaryCurves(scores="raw", on_invalid="skip")
curves.update(all_values, torch.zeros(len(all_values), dtype=torch.float16))
stored_scores = curves.state_dict()["shared"][1][:, 0]
torch.testing.assert_close(stored_scores, all_values.float(), rtol=0, atol=0, equal_nan=True)
print(curves.compute().skipped)
"""
    # Under RLIMIT_FSIZE, Python would leave truncated .pyc files that break later imports.
    env = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run_python("-c", script, env=env).strip() == "2046"


EPOCH_SCRIPT = """
import torch, streammetrics as sm
check_update()
curves, spans = sm.BinaryCurves(), sm.Spans(["O", "B-x"])
for rows in (2, 4, 6):
    y = torch.arange(rows) % 2
    curves.update(y * 0.5, y)
    spans.update(y, y)
print(sm.kernels.get_backend_name(y.device), curves.compute().auroc(), curves.compute().n, spans.compute().n)
"""


def test_fallback_without_torch_c_interfaces():
    hiding_script = """
import ctypes, torch
torch.Tensor.__dlpack_c_exchange_api__ = None
class OlderLibrary(ctypes.CDLL):
    def __getitem__(self, name):
        if name.startswith("torch_"):
            raise AttributeError(name)
        return super().__getitem__(name)
ctypes.CDLL = OlderLibrary
"""
    checking_script = "from streammetrics.kernels import cpu\n"
    checking_script += "print(cpu.find_thread_functions()['parallel_for'], curves._local_states[0].fast_path)"
    assert run_python("-c", hiding_script + UPDATE_SCRIPT + EPOCH_SCRIPT + checking_script).split() == [
        "cpu",
        "1.0",
        "12",
        "6",
        "0",
        "None",
    ]


def test_renamed_private_names_in_numba_and_torch_and_lazy_tensors():
    renaming_script = """
import warnings, torch
from numba.core.caching import Cache
load = Cache._load_overload
del Cache._load_overload
Cache.load_overload = lambda self, signature, context: (context.refresh(), load(self, signature, context))[1]
torch.are_deterministic_algorithms_enabled = torch._C._get_deterministic_algorithms
del torch._C._get_deterministic_algorithms, torch._C.__file__
warnings.simplefilter("always", UserWarning)
warnings.showwarning = lambda message, *_: print("public cache of Numba" in str(message))
"""
    lazy_tensor_script = """
import torch._lazy.ts_backend
from streammetrics.kernels import torch_internals
print(torch_internals.find_determinism_getter(), torch_internals.find_c_function("torch_parallel_for"))
torch._lazy.ts_backend.init()
metric, target = sm.Multiclass(3), torch.tensor([0, 1, 2, 2]).to("lazy")
for _ in range(2):
    metric.update(torch.eye(3)[[0, 1, 2, 0]].to("lazy"), target)
print(sm.kernels.get_backend_name(target.device), metric.compute().n, metric.compute().accuracy())
"""
    output_lines = run_python("-c", renaming_script + UPDATE_SCRIPT + EPOCH_SCRIPT + lazy_tensor_script).splitlines()
    assert output_lines == ["True", "cpu 1.0 12 6", "0 0", "portable 8 0.75"]


def test_fallback_with_numba_jit_disabled():
    assert run_python("-c", UPDATE_SCRIPT + EPOCH_SCRIPT, env={"NUMBA_DISABLE_JIT": "1"}).split() == [
        "portable",
        "1.0",
        "12",
        "6",
    ]


def test_unwritable_cache_directories(tmp_path):
    # Regular files occupy the paths of the cache directories, so that even root cannot create them.
    package = shutil.copytree(
        ROOT / "streammetrics", tmp_path / "streammetrics", ignore=shutil.ignore_patterns("__pycache__")
    )
    for directory in [package, *package.glob("**/")]:
        (directory / "__pycache__").touch()
    unwritable_path = str(package / "__pycache__")
    env = {
        "PYTHONPATH": str(tmp_path),
        "HOME": unwritable_path,
        "XDG_CACHE_HOME": unwritable_path,
        "NUMBA_CACHE_DIR": "",
    }
    script = (
        UPDATE_SCRIPT
        + "check_update(); c = sm.BinaryCurves(); c.update([.1, .9], [0, 1]); print(sm.__file__, c.compute().auroc())"
    )
    assert run_python("-c", script, env=env, cwd=tmp_path).split() == [str(package / "__init__.py"), "1.0"]


def test_million_classes_need_under_100_mb():
    script = """
import tracemalloc
check_update()
tracemalloc.start()
metric = sm.Multiclass(10**6)
metric.update(torch.arange(10**6), torch.arange(10**6))
assert metric.compute().f1() == 1
print(tracemalloc.get_traced_memory()[1])
"""
    assert int(run_python("-c", UPDATE_SCRIPT + script)) < 100e6


def test_spawned_process_receives_accumulators(tmp_path):
    (script := tmp_path / "spawning.py").write_text("""
import torch, streammetrics as sm
def child(rank, metrics):
    print(metrics[0].compute().n, metrics[1].compute()["loss"].mean())
if __name__ == "__main__":
    metrics = [sm.Binary(), sm.Collection({"loss": sm.Mean()})]
    metrics[0].update([1], [1])
    metrics[1].update(loss=0.5)
    torch.multiprocessing.spawn(child, (metrics,))
""")
    assert run_python(script).split() == ["1", "0.5"]
