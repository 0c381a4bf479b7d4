"""Exact validation F1 on any number of ranks: `torchrun --nproc-per-node=4 examples/train_ddp.py`."""

import torch
import torch.distributed as dist
from digits import load_datasets, make_model, train_epoch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import streammetrics as sm

dist.init_process_group("gloo")  # on GPUs, use "nccl" and move the model and the batches
train, validation = load_datasets()
model = DistributedDataParallel(make_model())
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
train_loader = DataLoader(train, 32, sampler=DistributedSampler(train))
# A DistributedSampler would pad the 450 validation rows to 452 on 4 ranks.
validation_loader = DataLoader(validation, batch_sampler=sm.EvaluationBatchSampler(validation, 64))

metric = sm.Multiclass(10)

for epoch in range(3):
    train_loader.sampler.set_epoch(epoch)
    train_epoch(model, optimizer, train_loader)
    with torch.no_grad():
        for images, labels in validation_loader:
            metric.update(model(images), labels)
    result = metric.compute(reset=True)  # every rank calls it, and gets the same total
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: F1 {result.f1():.4f}, {result.n} validation rows on {dist.get_world_size()} ranks")

if dist.get_rank() == 0:
    single_process_metric = sm.Multiclass(10)
    for images, labels in DataLoader(validation, 64):
        single_process_metric.update(model.module(images), labels)
    print("F1 over all ranks:", result.f1())
    print("F1 in one process:", single_process_metric.compute(sync=False).f1())
dist.barrier()
dist.destroy_process_group()
