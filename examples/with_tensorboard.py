"""Logs every epoch's scores to TensorBoard. See them with `tensorboard --logdir runs`."""

import torch
from digits import load_datasets, make_model, train_epoch
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

import streammetrics as sm

train, validation = load_datasets()
model, metric = make_model(), sm.Multiclass(10)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

with SummaryWriter("runs/digits") as writer:
    for epoch in range(3):
        train_epoch(model, optimizer, DataLoader(train, 32, shuffle=True))
        for images, labels in DataLoader(validation, 128):
            metric.update(model(images), labels)
        scores = metric.compute(reset=True).to_dict("val/", per_class=True)
        for name, value in scores.items():
            writer.add_scalar(name, value, epoch)
print(f"logged {len(scores)} scores an epoch, with val/f1 at {scores['val/f1']:.4f}")
