"""A typical LightningModule under ddp_spawn: `python -m tests.compat.lightning_template OUTPUT_DIRECTORY`."""

import sys

import lightning
import torch
from sklearn.metrics import roc_auc_score
from streammetrics.compat.classification.accuracy import Accuracy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import streammetrics as sm
from streammetrics.compat import AsMetric, MaxMetric, MeanMetric, MetricCollection
from streammetrics.compat.classification import BinaryAUROC, BinaryStatScores
from tests.helpers import assert_close

torch.manual_seed(0)
FEATURES = torch.randn(101, 4)
TARGET = (FEATURES[:, :3] + torch.randn(101, 3)).argmax(1)


class Support(BinaryStatScores):
    def compute(self):
        return super().compute()[:4].sum().float()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 3)
        self.train_acc, self.val_acc = (Accuracy(task="multiclass", num_classes=3) for _ in range(2))
        self.train_loss, self.val_acc_best = MeanMetric(), MaxMetric()
        collection = sm.Collection({"class": sm.Multiclass(3), "loss": sm.Mean()})
        self.val_loss = AsMetric(collection, lambda result: result["loss"].mean())
        self.rows = AsMetric(sm.Multiclass(3), lambda result: float(result.n))
        self.stats, self.support, self.auroc = MetricCollection([BinaryStatScores()]), Support(), BinaryAUROC()

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        self.train_loss(loss := cross_entropy(logits, batch[1]))
        self.train_acc(logits.argmax(1), batch[1])
        self.log_dict({"train/loss": self.train_loss, "train/acc": self.train_acc}, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        logits = self.net(batch[0])
        self.val_acc(logits.argmax(1), batch[1])
        self.val_loss(logits, batch[1], loss=cross_entropy(logits, batch[1], reduction="none"))
        self.rows(logits, batch[1])
        for update_metric in (self.stats, self.stats.update, self.support, self.auroc.update):
            update_metric(logits[:, 0], batch[2].long())
        self.log_dict({"val/support": self.support, "val/auroc": self.auroc})
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc, "val/rows": self.rows})

    def on_validation_epoch_end(self):
        assert self.trainer.sanity_checking or self.stats.compute()["BinaryStatScores"][:4].sum() == 2 * 101
        self.stats.reset()
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def on_train_end(self):
        logged, logits = self.trainer.callback_metrics, self.net(FEATURES).detach()
        assert_close(logged["val/loss"], cross_entropy(logits, TARGET), 1e-6)
        assert_close(logged["val/acc"], (logits.argmax(1) == TARGET).float().mean(), 1e-6)
        assert_close(logged["val/auroc"], roc_auc_score(TARGET == 0, logits[:, 0]), 1e-6)
        assert logged["val/rows"] == logged["val/support"] == 101 and logged["val/acc_best"] >= logged["val/acc"]
        print("checked rank", self.global_rank, flush=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


if __name__ == "__main__":
    loader = DataLoader(TensorDataset(FEATURES, TARGET, TARGET == 0), batch_size=8)
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=2, default_root_dir=sys.argv[1], logger=False,
        enable_progress_bar=False, enable_checkpointing=False,
    ).fit(Model(), loader, loader)  # fmt: skip
