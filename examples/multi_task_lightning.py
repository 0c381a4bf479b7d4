"""Trains a two-head model on 2 ranks, logs every score of two validation sets, and stops early on F1."""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.datasets import load_digits
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import streammetrics as sm
from streammetrics.integrations.lightning import AsMetricCollection


def load_datasets():
    """Return the training set, and a clean and a noisy validation set."""
    torch.manual_seed(0)
    images, digits = map(torch.tensor, load_digits(return_X_y=True))
    images, is_odd = images.float() / 16, digits % 2
    noisy_images = images + 0.3 * torch.randn_like(images)
    return (
        TensorDataset(images[:1200], digits[:1200], is_odd[:1200]),
        TensorDataset(images[1200:1501], digits[1200:1501], is_odd[1200:1501]),
        TensorDataset(noisy_images[1500:], digits[1500:], is_odd[1500:]),
    )


class TwoHeads(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 11))
        tasks = sm.Collection({"digit": sm.Multiclass(10), "odd": sm.BinaryCurves(scores="logits"), "loss": sm.Mean()})
        scores = ["accuracy", "f1", "auroc"]
        self.val = torch.nn.ModuleList(AsMetricCollection(tasks, prefix, scores) for prefix in ("clean/", "noisy/"))

    def forward(self, images, digits, is_odd):
        logits = self.net(images)
        digit_logits, odd_logits = logits[:, :10], logits[:, 10]
        losses = cross_entropy(digit_logits, digits, reduction="none")
        losses = losses + binary_cross_entropy_with_logits(odd_logits, is_odd.float(), reduction="none")
        return digit_logits, odd_logits, losses

    def training_step(self, batch, batch_idx):
        return self(*batch)[2].mean()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        digit_logits, odd_logits, losses = self(*batch)
        self.val[dataloader_idx].update(digit=(digit_logits, batch[1]), odd=(odd_logits, batch[2]), loss=losses)
        self.log_dict(self.val[dataloader_idx], add_dataloader_idx=False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def train_model():
    train_set, *validation_sets = load_datasets()
    stopping = EarlyStopping("clean/digit/f1", min_delta=0.01, patience=1, mode="max")
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=30, callbacks=[stopping],
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )  # fmt: skip
    loaders = [DataLoader(dataset, batch_size=32) for dataset in validation_sets]
    trainer.fit(TwoHeads(), DataLoader(train_set, batch_size=32, shuffle=True), loaders)
    return trainer


if __name__ == "__main__":
    trainer = train_model()
    trainer.print({key: round(value.item(), 4) for key, value in trainer.callback_metrics.items()})
