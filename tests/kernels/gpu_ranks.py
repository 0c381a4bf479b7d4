"""One rank of test_hardware.py: `python -m tests.kernels.gpu_ranks BACKEND DEVICE DIRECTORY RANK_FIELD WORLD_SIZE`."""

import sys
import warnings

import torch
import torch.distributed as dist

from streammetrics.core import distributed
from tests.gpu import move_batch
from tests.helpers import assert_close
from tests.kinds import ACCUMULATOR_FACTORIES, compute_score_list, make_update_arguments, make_updated_accumulator

TESTED_KINDS = ["no matrix", "binary curves", "binary bins", "multiclass curves", "plain collection", "cases"]
TESTED_KINDS += ["grouped multiclass curves", "window of binary curves"]

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The scores were binned")
    backend_name, device, directory, rank, world_size = *sys.argv[1:4], *map(int, sys.argv[4:])
    dist.init_process_group(backend_name, f"file://{directory}/rendezvous", world_size=world_size, rank=rank)
    if world_size == 1:  # NCCL takes one rank for each GPU, and one rank would skip the collectives.
        distributed.has_multiple_ranks = lambda group: True
        distributed._find_equal_ranks = lambda *arguments: []
    for metric_kind in TESTED_KINDS:
        metric, expected = (
            ACCUMULATOR_FACTORIES[metric_kind](),
            compute_score_list(make_updated_accumulator(metric_kind, range(190)), sync=False),
        )
        arguments, keywords = move_batch(device, *make_update_arguments(metric_kind, range(rank, 190, world_size)))
        metric.update(*arguments, **keywords)
        assert_close(compute_score_list(metric), expected, 1e-6)
        if (backend_name, metric_kind) == ("nccl", "binary curves"):
            assert metric.compute()._stored_rows[0].device == torch.device("cuda", 0)
        metric.load_state_dict(metric.state_dict())
        assert_close(compute_score_list(metric), expected, 1e-6)
    dist.destroy_process_group()
