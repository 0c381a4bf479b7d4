"""Accelerate: `accelerate launch with_accelerate.py` gives one process's scores on any number of them."""

import torch
from accelerate import Accelerator
from digits import load_datasets, make_model
from torch.utils.data import DataLoader

import streammetrics as sm

accelerator, (train, validation), model = Accelerator(), load_datasets(), make_model()
model, optimizer, train_loader = accelerator.prepare(
    model, torch.optim.Adam(model.parameters(), 1e-2), DataLoader(train, 32, shuffle=True)
)
# The sampler shards the rows without padding, so this loader is not prepared.
validation_loader = DataLoader(validation, batch_sampler=sm.EvaluationBatchSampler(validation, 128))
metric = sm.Multiclass(10)

for epoch in range(1, 4):
    for images, labels in train_loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
    with torch.no_grad():
        for images, labels in validation_loader:
            images, labels = images.to(accelerator.device), labels.to(accelerator.device)
            metric.update(model(images), labels)  # Nothing needs gathering.
    result = metric.compute(reset=True)  # Every rank calls it, and gets the total.
    accelerator.print(f"epoch {epoch}: F1 {result.f1():.4f} on {result.n} rows")
accelerator.end_training()
