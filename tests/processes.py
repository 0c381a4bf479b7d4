"""Child processes for tests. They fork from one server, which imports torch and the frameworks only once."""

import gc
import inspect
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 240
# `lightning` is absent, because a test asserts that `pytorch_lightning` does not import it.
PRELOADED_MODULES = [
    "tests.processes",
    "hypothesis.strategies",
    "numba",
    "pytorch_lightning",
    "sklearn.metrics",
    "streammetrics.compat",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "transformers.trainer",
]
# Neither an OpenMP thread pool nor an initialized CUDA driver survives a fork.
SERVER_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@cache
def get_process_context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    with patch.dict(os.environ, SERVER_ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _execute_script(path, working_directory, environment, output_directory):
    gc.freeze()
    os.chdir(working_directory)
    sys.argv, sys.path = [str(path)], [str(Path(path).parent), *sys.path]
    with (
        open(output_directory / "stdout", "w") as stdout,
        open(output_directory / "stderr", "w") as stderr,
        patch.dict(os.environ, environment, clear=True),
    ):
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        runpy.run_path(str(path), run_name="__main__")


def run_forked_script(path, working_directory=None, timeout=TIMEOUT_SECONDS):
    """Run the script at `path` as `__main__`, assert that it succeeds, and return its standard output."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = path, working_directory or Path.cwd(), os.environ | SERVER_ENVIRONMENT, Path(directory)
        process = get_process_context().Process(target=_execute_script, args=arguments)
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
            process.join()
        stdout, stderr = (Path(directory, name).read_text() for name in ("stdout", "stderr"))
    assert process.exitcode == 0, stdout[-3000:] + stderr[-5000:]
    return stdout


def _serve_rank(connection, rank, world_size, rendezvous_url, collective_timeout):
    """Call each function that `connection` delivers, and reply with its traceback or None."""
    gc.freeze()
    torch.set_num_threads(1)
    launcher_environment = {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}
    launcher_environment |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    dist.init_process_group("gloo", rendezvous_url, timedelta(seconds=collective_timeout), world_size, rank)
    while True:
        try:
            function, arguments, environment, warning_filters = connection.recv()
        except EOFError:
            return
        try:
            with (
                patch.dict(os.environ, environment | launcher_environment, clear=True),
                pytest.MonkeyPatch.context() as monkeypatch,
                warnings.catch_warnings(),
            ):
                warnings.resetwarnings()
                warnings.filters.extend(warning_filters)
                arguments |= {"rank": rank, "world_size": world_size, "monkeypatch": monkeypatch}
                function(**{name: arguments[name] for name in inspect.signature(function).parameters})
                dist.barrier()
        except BaseException:  # pytest's failures do not derive from Exception.
            connection.send(traceback.format_exc())
        else:
            connection.send(None)


class RankPool:
    """`world_size` processes in one gloo process group on loopback. They start on first use, and after a failure."""

    def __init__(self, world_size, collective_timeout=120):
        self.world_size, self.collective_timeout = world_size, collective_timeout
        self.processes, self.connections = [], []

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.stop_ranks()

    def start_ranks(self):
        context, self.directory = get_process_context(), tempfile.TemporaryDirectory()
        rendezvous_url = Path(self.directory.name, "rendezvous").as_uri()
        for rank in range(self.world_size):
            connection, child_connection = context.Pipe()
            arguments = child_connection, rank, self.world_size, rendezvous_url, self.collective_timeout
            process = context.Process(target=_serve_rank, args=arguments)
            process.start()
            child_connection.close()
            self.processes.append(process)
            self.connections.append(connection)

    def stop_ranks(self):
        for process in self.processes:
            process.kill()
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.join()
            connection.close()
        if self.processes:
            self.directory.cleanup()
        self.processes, self.connections = [], []

    def run_function(self, function, *, allow_exit=False, **arguments):
        """Call the module-level `function` on every rank, and fail with the first traceback.

        Its parameters come from `arguments`, or are `rank`, `world_size` and a `monkeypatch` that is local to the rank.
        It runs with the caller's environment variables and warning filters.
        With `allow_exit`, a rank may exit with status 0 instead of returning.
        """
        try:
            if not self.processes:
                self.start_ranks()
            for connection in self.connections:
                connection.send((function, arguments, os.environ | SERVER_ENVIRONMENT, warnings.filters))
            self._wait_for_replies(allow_exit)
        except BaseException:
            self.stop_ranks()  # The other ranks may be blocked in a collective.
            raise

    def _wait_for_replies(self, allow_exit):
        pending_ranks = {connection: rank for rank, connection in enumerate(self.connections)}
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while pending_ranks:
            ready_connections = wait(list(pending_ranks), deadline - time.monotonic())
            assert ready_connections, f"Ranks {list(pending_ranks.values())} timed out after {TIMEOUT_SECONDS} s."
            for connection in ready_connections:
                rank = pending_ranks.pop(connection)
                try:
                    error = connection.recv()
                except (EOFError, ConnectionError):
                    self.processes[rank].join()
                    exit_code = self.processes[rank].exitcode
                    error = None if allow_exit and exit_code == 0 else f"The process exited with status {exit_code}."
                if error:
                    pytest.fail(f"Rank {rank} of {self.world_size} failed:\n{error}", pytrace=False)
