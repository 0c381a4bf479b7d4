"""The data and model that the training examples share."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset, random_split


def load_datasets():
    """scikit-learn's 8 x 8 digits: 1,347 to train on and 450 to validate."""
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return random_split(dataset, [1347, 450], torch.Generator().manual_seed(0))


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def train_epoch(model, optimizer, batches):
    for images, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
