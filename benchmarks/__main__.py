"""Benchmarks streammetrics against peer libraries, after checking that their results agree."""

import argparse
import importlib
from importlib.metadata import version

import numpy as np
import torch

from benchmarks.timing import is_installed

SUITES = ("jobs", "updates", "features", "logging_calls", "grouped", "precision_at_k", "paired", "costs")
GPU_SUITES = ("jobs", "updates", "bandwidth", "launches", "costs")

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="jobs", choices=(*SUITES, "bandwidth", "launches", "all"))
    parser.add_argument("only", nargs="*", help="names of the suite's parts to run, such as curves")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"), help=f"cuda is for {GPU_SUITES}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes and the data")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    torch.set_num_threads(arguments.threads)
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else f"{arguments.threads} CPU threads"
    print(
        hardware,
        *(
            f"{name} {version(name)}"
            for name in ("torch", "numba", "triton", "torchmetrics", "torcheval")
            if is_installed(name)
        ),
        sep=", ",
    )
    suites = GPU_SUITES if arguments.device == "cuda" else SUITES
    for suite in suites if arguments.suite == "all" else [arguments.suite]:
        torch.manual_seed(arguments.seed)
        selection_arguments = [arguments.only] if arguments.only and suite in {"jobs", "features", "costs"} else []
        importlib.import_module(f"benchmarks.{suite}").main(
            arguments.device, np.random.default_rng(arguments.seed), *selection_arguments
        )
