"""Updates with DTensors and the results of asynchronous collectives, on a gloo group of one rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import streammetrics as sm
from streammetrics import compat
from tests.helpers import assert_close
from tests.kinds import ACCUMULATOR_FACTORIES, compute_score_list, make_update_arguments, make_updated_accumulator


def check_accumulators(wrap_tensor):
    for metric_kind in ("multiclass", "grouped multilabel", "spans", "paired"):
        metric = ACCUMULATOR_FACTORIES[metric_kind]()
        for start in range(0, 50, 10):  # The three plain batches in the middle cache the fast path.
            convert_tensor = wrap_tensor if start in (0, 40) else torch.clone
            arguments, keywords = make_update_arguments(metric_kind, range(start, start + 10), weighted=True)
            metric.update(
                *map(convert_tensor, arguments), **{name: convert_tensor(value) for name, value in keywords.items()}
            )
        assert_close(
            compute_score_list(metric), compute_score_list(make_updated_accumulator(metric_kind, range(50), True)), 1e-6
        )


def check_losses_and_compat(wrap_tensor):
    logits, target, loss = torch.randn(8, 3), torch.arange(8) % 3, torch.rand(8)
    collection = sm.Collection({"class": sm.Multiclass(3, ignore_index=2), "loss": sm.Mean()})
    accuracy, mean = compat.MulticlassAccuracy(3), compat.MeanMetric()
    for convert_tensor in (torch.clone, torch.clone, torch.clone, wrap_tensor):
        collection.update(convert_tensor(logits), convert_tensor(target), loss=convert_tensor(loss))
        mean.update(convert_tensor(loss))
        assert_close(accuracy(convert_tensor(logits), convert_tensor(target)), accuracy(logits, target))
    assert_close(collection.compute()["loss"].mean(), loss[target != 2].mean(), 1e-6)
    assert_close(mean.compute(), loss.mean(), 1e-6)
    assert collection.compute()["class"].n == 24


def main():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))

    def replicate_tensor(tensor):
        return DTensor.from_local(tensor, mesh, [Replicate()])

    for wrap_tensor in (replicate_tensor, AsyncCollectiveTensor):
        check_accumulators(wrap_tensor)
        check_losses_and_compat(wrap_tensor)

    layer, metric = parallelize_module(torch.nn.Linear(4, 3), mesh, RowwiseParallel()), sm.Multiclass(3)
    logits = layer(torch.randn(8, 4))
    target = logits.argmax(1)
    metric.update(logits, target)
    for placement in (Partial(), Shard(0)):
        with pytest.raises(ValueError, match=r"preds is a DTensor.*full_tensor\(\)"):
            metric.update(DTensor.from_local(torch.randn(8, 3), mesh, [placement]), target)
    torch.compile(lambda preds: metric.update(preds, target), fullgraph=True, backend="eager")(replicate_tensor(target))
    del AsyncCollectiveTensor.wait
    metric.update(AsyncCollectiveTensor(target), target)
    print(metric.compute().n, metric.compute().accuracy())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
