"""Trains a small network, and logs validation loss and F1 after each epoch."""

import torch
from digits import load_datasets, make_model, train_epoch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from tqdm import tqdm

import streammetrics as sm

train, validation = load_datasets()
model = make_model()
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
metrics = sm.Collection({"class": sm.Multiclass(10), "loss": sm.Mean()})

for epoch in range(1, 11):
    train_epoch(model, optimizer, tqdm(DataLoader(train, 32, shuffle=True), f"epoch {epoch}", leave=False))
    with torch.inference_mode():
        for images, labels in DataLoader(validation, 128):
            logits = model(images)
            metrics.update(logits, labels, loss=cross_entropy(logits, labels, reduction="none"))
    result = metrics.compute(reset=True)
    print(f"epoch {epoch:2}: validation F1 {result['class'].f1():.4f}, loss {result['loss'].mean():.4f}")

print(result["class"])
